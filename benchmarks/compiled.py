"""bf16, compiled bf16 and compiled FP8 on alpaca in the real host, stock and with smartpad.

On a CUDA GPU the model has Llama-3.2-1B's shape. Without one it is tiny and in float32, and FP8 is left out.
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from harness import data
from harness.graphs import counting_graphs
from harness.hosts import HOST, Job
from harness.models import build_tokenizer
from smartpad_plugin.inspection.precision import fp8_layers

from .datasets import as_conversation, as_messages, load
from .meter import Meter, tokens_per_second
from .report import print_table
from .runs import GPU, SHAPES, TOKENIZER_SIZE, lora_job, on_random_weights

MODES = {"eager": {}, "compiled": {"torch_compile": True}, "compiled FP8": {"torch_compile": True, "fp8": True}}


def measure(job: Job, warm_up: int) -> tuple[float, list[float], list[str]]:
    """The speed, the losses, and the cells that describe the run."""
    meter = Meter(warm_up=warm_up, hooks=False)
    with on_random_weights(), counting_graphs() as counted:
        record = job.run(meter.follow)
    cells = [len(list(fp8_layers(record.trainer.model))), counted["graphs"], counted["breaks"], f"{record.padding:.1%}"]
    return tokens_per_second([meter]), record.logged("loss"), list(map(str, cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="LLaMA-Factory's data folder; without it the data is synthetic")
    parser.add_argument("--step", default="4x4", help="MICRO-BATCHxACCUMULATION")
    parser.add_argument("--steps", type=int, default=50, help="of which the first half is not timed")
    args = parser.parse_args()
    chats = list(map(as_conversation, load(args.data, "alpaca") if args.data else data.instructions(999, scale=80)))
    shape, (size, accumulation) = SHAPES["Llama-3.2-1B" if GPU else "tiny"], map(int, args.step.split("x"))
    tokenizer = build_tokenizer((text for chat in chats for _, text in chat), min(TOKENIZER_SIZE, shape["vocab_size"]))
    results = {}
    with tempfile.TemporaryDirectory() as name:
        job = lora_job(data.write(Path(name) / "data.json", as_messages(chats)), tokenizer, shape, args.steps)
        job = replace(job, micro_batch=size, accumulation=accumulation, lora=False, checkpointing=False, axolotl={})
        for mode in list(MODES)[: 3 if GPU else 2]:
            for run in ("stock", "smartpad"):
                each = replace(job, stock=run == "stock", keys=job.keys | MODES[mode])
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    results[mode, run] = pool.submit(measure, each, args.steps // 2).result()
    peer, expected, _ = results["eager", "stock"]
    table = [
        [*names, *cells, f"{np.abs(np.subtract(losses, expected)).max():.1e}", f"{speed / peer:.2f}×"]
        for names, (speed, losses, cells) in results.items()
    ]
    print(f"{HOST}, {args.step}, in {'bf16 on a GPU' if GPU else 'float32 on a CPU'}")
    print_table(["Mode", "Run", "FP8 layers", "Graphs", "Breaks", "Padding", "Loss differs by", "Speed"], table)


if __name__ == "__main__":
    main()
