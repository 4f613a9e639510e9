"""What laying out the host's own packs gains, and how evenly ranks then work.

On a CPU, time is that of one thread. On a CUDA GPU the model has the shape of Llama-3.2-1B, and trains in bf16 with
LoRA, checkpointing and FlashAttention.
"""

import argparse
import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import torch

from harness import data, models
from harness.foretold import forecast_of
from harness.hosts import HOST, ONE_EPOCH, Job
from harness.packs import busiest_ranks

from .datasets import as_conversation, as_messages, conversations
from .meter import Meter, tokens_per_second
from .report import output_to, print_table
from .runs import GPU, LOG, TOKENIZER_SIZE, lora_job, measure, measure_apart, without_passes
from .sharing import SHAPE, with_system_prompt
from .unmasked import attending_by_sample

PACKING = {
    "llamafactory": {"neat_packing": True, **({"flash_attn": "fa2"} if GPU else {})},
    "axolotl": {"sample_packing": True, **({"attn_implementation": "flash_attention_2"} if GPU else {})},
}[str(HOST)]
LAYOUT_ALONE = {"skip_unlabelled": False, "share_prefixes": False, "checkpointing": "host"}


def run(job: Job, warm_up: int) -> Meter:
    if GPU:
        return measure_apart(job, warm_up)[0]
    with mock.patch("benchmarks.meter._now", time.process_time), attending_by_sample() if job.stock else nullcontext():
        return measure(job, warm_up, memory=False)[0]


def speeds(job: Job, rounds: int, warm_up: int) -> list[str]:
    jobs = replace(job, stock=True), replace(job, keys=job.keys | {"smartpad": LAYOUT_ALONE}), job
    stock, alone, ours = np.array([[tokens_per_second([run(each, warm_up)]) for each in jobs] for _ in range(rounds)]).T
    ratios = ours / stock, alone / stock, ours / alone
    return [f"{median(each):.2f}× ({min(each):.2f} to {max(each):.2f})" for each in ratios]


def epoch(job: Job) -> list[str]:
    """Lays out every step as training would, without the passes through the model, beside what `plan --data` says."""
    job = replace(job, keys=job.keys | ONE_EPOCH[str(HOST)])
    with output_to(LOG):
        planned = forecast_of(job.write_config(), job.folder)["data"]
    with without_passes(lambda trainer, *_: torch.zeros((), device=trainer.args.device)):
        measure(job, warm_up=0, memory=False)
    foreseen, report = next(each for each in planned["layouts"] if each["layout"] == "packs"), job.report()
    errors = (foreseen[f"{name}_per_step"] * report["last_step"] / report[name] - 1 for name in ("positions", "passes"))
    paddings = 1 - report["real_tokens"] / report["stock_positions"], report["padding_share"]
    return [*(f"{each:.2%}" for each in paddings), *(f"{each:+.1%}" for each in errors)]


def print_ranks() -> None:
    rows = []
    for packs in (1, 2, 4):
        found = (f"{each.mean():.3f}, {each.max():.3f}" for each in busiest_ranks(packs, steps=200))
        rows.append([packs, *found])
    print("The busiest of 8 ranks over their mean, with packs of 8,192 tokens: in the mean step, and in the worst.")
    print_table(["Packs in a step", "As drawn", "smartpad"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="LLaMA-Factory's data folder; without it the data is synthetic")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--warm-up", type=int, default=6 if GPU else 1, help="steps before the timed ones")
    parser.add_argument("--timed", type=int, default=12 if GPU else 2, help="steps that are timed")
    args = parser.parse_args()
    torch.set_num_threads(1)
    made_up: Any = map(as_conversation, data.instructions(999, scale=80))
    chats = conversations(args.data, "alpaca") if args.data else list(made_up)
    tokenizer = models.build_tokenizer(
        [text for chat in chats for _, text in chat], min(TOKENIZER_SIZE, SHAPE["vocab_size"])
    )
    with tempfile.TemporaryDirectory() as name:
        jobs = {}
        for case, own in {"system prompt": with_system_prompt(chats, tokenizer), "alpaca": chats}.items():
            (Path(name) / case).mkdir()
            path = data.write(Path(name) / case / "data.json", as_messages(own))
            job = lora_job(path, tokenizer, SHAPE, args.warm_up + args.timed)
            job = replace(job, lora=GPU, checkpointing=GPU, **{str(HOST): getattr(job, str(HOST)) | PACKING})
            # LLaMA-Factory's FlashAttention takes one pack at a time.
            size = 2 if HOST == "axolotl" else 1
            jobs[case] = replace(job, micro_batch=size, accumulation=4 // size)
        # Counting comes last, because it leaves this process holding memory on the GPU.
        timed = {case: speeds(job, args.rounds, args.warm_up) for case, job in jobs.items()}
        table = [[case, *timed[case], *epoch(job)] for case, job in jobs.items()]
    print(f"{HOST} on {torch.cuda.get_device_name() if GPU else 'one thread'}")
    ratios, plans = ["Speed ÷ stock", "Layout alone", "÷ layout alone"], ["Plan's positions", "Plan's passes"]
    print_table(["Case", *ratios, "Stock's padding", "Padding", *plans], table)
    print_ranks()


if __name__ == "__main__":
    main()
