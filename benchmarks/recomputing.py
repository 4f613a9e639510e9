"""What keeping layers gains in the real host, with LoRA and checkpointing: `checkpointing: auto` beside `host`.

On a CPU the model is SmolLM2-135M, under a `memory_limit`, and time is that of one thread. On a CUDA GPU it has
Llama-3.1-8B's shape, the GPU is the limit, and the stock host runs too.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness import data
from harness.hosts import HOST, Job

from .datasets import as_conversation, as_messages, load
from .meter import Meter, tokens_per_second
from .report import output_to, print_table
from .runs import GPU, LOG, SHAPES, lora_job, measure_apart

MODEL, CPU_LIMIT = "HuggingFaceTB/SmolLM2-135M-Instruct", "12GB"


def as_in_the_example(job: Job) -> Job:
    """LLaMA-Factory's train_lora/qwen3_lora_sft.yaml, and Axolotl's llama-3/lora-1b.yml. A CPU gets one pack a step."""
    if HOST == "llamafactory":
        return replace(job, micro_batch=1, accumulation=8)
    own = {**job.axolotl, "sample_packing": True, "lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05}
    return replace(job, micro_batch=2 if GPU else 1, accumulation=2 if GPU else 1, axolotl=own)


def measure(job: Job, warm_up: int) -> Meter:
    if GPU:
        return measure_apart(job, warm_up)[0]
    meter = Meter(warm_up=warm_up)
    torch.set_num_threads(1)
    with output_to(LOG), mock.patch("benchmarks.meter._now", time.process_time):
        job.run(meter.follow)
    return meter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="LLaMA-Factory's data folder; without it the data is synthetic")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=18 if GPU else 3, help="of which the first third is not timed")
    args = parser.parse_args()
    chats = map(as_conversation, load(args.data, "alpaca") if args.data else data.instructions(999, scale=80))
    with tempfile.TemporaryDirectory() as name:
        path = data.write(Path(name) / "data.json", as_messages(list(chats)))
        job = as_in_the_example(
            lora_job(path, AutoTokenizer.from_pretrained(MODEL), SHAPES["Llama-3.1-8B"], args.steps)
        )
        if not GPU:  # The hosts would keep its bf16, which most CPUs only emulate.
            AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).save_pretrained(job.model)
        limit = "auto" if GPU else CPU_LIMIT
        blocks = {f"checkpointing: {each}": {"checkpointing": each, "memory_limit": limit} for each in ("host", "auto")}
        jobs = {"stock": replace(job, stock=True)} if GPU else {}
        jobs |= {name: replace(job, keys=job.keys | {"smartpad": block}) for name, block in blocks.items()}
        meters: dict[str, list[Meter]] = {name: [] for name in jobs}
        for _ in range(args.rounds):
            for name, each in jobs.items():
                meters[name].append(measure(each, args.steps // 3))
        shares = job.report()["recomputed_share"]
    peer, rows = next(iter(meters.values())), []
    for name, own in meters.items():
        ratios = [
            tokens_per_second([ours]) / tokens_per_second([theirs]) for ours, theirs in zip(own, peer, strict=True)
        ]
        rows.append(
            [name, f"{tokens_per_second(own):,.0f}", f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"]
        )
    device = torch.cuda.get_device_name() if GPU else "one thread"
    print(f"{HOST} on {device}. Over all steps, the first included, `auto` recomputed {shares:.0%}.")
    print_table(["Run", "Real tokens/s", "Speed"], rows)


if __name__ == "__main__":
    main()
