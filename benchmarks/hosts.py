"""The real host with LoRA and checkpointing: stock, with its own packing, and with smartpad.

On a CUDA GPU the models have Llama's shapes and train in bf16. Without one, the same code runs on a tiny shape.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import mean

import torch

from harness import data
from harness.hosts import HOST, Job
from harness.models import build_tokenizer
from smartpad_plugin.planning.rounding import round_up

from .datasets import as_conversation, as_messages, load, tokenise
from .meter import tokens_per_second
from .report import print_table
from .runs import GPU, LIMIT, SHAPES, TOKENIZER_SIZE, lora_job, measure_apart

STEPS = ("1x8", "2x4", "8x4")


def variants(job: Job, tokens_per_sample: float) -> dict[str, Job]:
    """Packing gets a step's tokens in a single pass, which is the fastest that it can be."""
    stock, tokens = replace(job, stock=True), job.micro_batch * job.accumulation * tokens_per_sample
    rows = max(round(tokens / LIMIT), 1)
    packed = replace(
        stock,
        micro_batch=rows,
        accumulation=1,
        max_length=round_up(int(tokens / rows), 64),
        llamafactory={**job.llamafactory, "neat_packing": True},
        axolotl={**job.axolotl, "sample_packing": True},
    )
    return {"stock": stock, "packing": packed, "smartpad": job}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="LLaMA-Factory's data folder; without it the data is synthetic")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:2] if GPU else ["tiny"])
    parser.add_argument("--steps", nargs="+", default=STEPS, help="each as MICRO-BATCHxACCUMULATION")
    parser.add_argument("--warm-up", type=int, default=6 if GPU else 1, help="steps before the timed ones")
    parser.add_argument("--timed", type=int, default=12, help="steps that are timed")
    args = parser.parse_args()
    rows = load(args.data, "alpaca") if args.data else data.instructions(999, scale=80)

    print(f"{HOST} on {torch.cuda.get_device_name() if GPU else 'a CPU, which says nothing about a GPU'}")
    for shape in args.shapes:
        with tempfile.TemporaryDirectory() as name:
            folder, chats = Path(name), [as_conversation(row) for row in rows]
            size = min(TOKENIZER_SIZE, SHAPES[shape]["vocab_size"])
            tokenizer = build_tokenizer((text for chat in chats for _, text in chat), size)
            per_sample = mean(len(sample["input_ids"]) for sample in tokenise(tokenizer, chats))
            path = data.write(folder / "data.json", as_messages(chats))
            job = lora_job(path, tokenizer, SHAPES[shape], args.warm_up + args.timed)
            table = [row for step in args.steps for row in _compare(job, step, per_sample, args.warm_up)]
        print(f"{shape}, {per_sample:.0f} tokens a sample")
        print_table(["Step", "Run", "Passes", "Tokens per step", "Real tokens/s", "Speed", "Peak memory"], table)


def _compare(job: Job, step: str, tokens_per_sample: float, warm_up: int) -> list[list[str]]:
    size, accumulation = map(int, step.split("x"))
    jobs = variants(replace(job, micro_batch=size, accumulation=accumulation), tokens_per_sample)
    results = {name: measure_apart(each, warm_up) for name, each in jobs.items()}
    stock = tokens_per_second([results["stock"][0]])
    return [
        [
            step,
            name,
            f"{meter.passes_per_step:.1f}",
            f"{meter.real_tokens / (job.steps - warm_up):,.0f}",
            f"{tokens_per_second([meter]):,.0f}",
            f"{tokens_per_second([meter]) / stock:.2f}×",
            f"{peak / 2**30:.2f} GiB",
        ]
        for name, (meter, peak) in results.items()
    ]


if __name__ == "__main__":
    main()
