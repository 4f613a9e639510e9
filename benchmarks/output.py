"""What `skip_unlabelled` saves by itself: memory with a large vocabulary, and time where few tokens have a label."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from harness.hosts import Job
from harness.models import build_model, build_tokenizer
from smartpad_plugin import attach

from .datasets import write_chats
from .meter import Meter, peak_memory, tokens_per_second
from .report import output_to, print_table

VOCABULARY, TOKENS, SAMPLES = 128_256, 4096, 8
LOG = Path("outputs") / "bench-output.log"


def peak_of_one_pass(skip: bool, folder: Path) -> int:
    """In bytes, beyond the weights. Every token has a label, and the output layer trains."""
    rows = np.random.default_rng(0).integers(3, VOCABULARY, (SAMPLES, TOKENS // SAMPLES)).tolist()
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": SAMPLES, "max_steps": 1}
    trainer = Trainer(
        build_model(vocab_size=VOCABULARY, hidden_size=192, intermediate_size=384),
        TrainingArguments(folder, optim="sgd", use_cpu=True, save_strategy="no", report_to="none", **options),
        DataCollatorForSeq2Seq(build_tokenizer(["a"])),
        [{"input_ids": ids, "labels": ids} for ids in rows],
    )
    attach(trainer, tokens_per_pass=TOKENS, skip_unlabelled=skip)
    meter = Meter(warm_up=0)
    meter.follow(trainer)
    with peak_memory() as peak:
        trainer.train()
    assert (meter.passes, meter.positions) == (1, TOKENS)
    return peak[0]


def timed(job: Job, skip: bool) -> Meter:
    meter = Meter()
    replace(job, keys={"smartpad": {"skip_unlabelled": skip}, "overwrite_output_dir": True}).run(meter.follow)
    return meter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="LLaMA-Factory's data folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, logits = Path(name), TOKENS * VOCABULARY * torch.float32.itemsize
        with output_to(LOG):
            peaks = {skip: peak_of_one_pass(skip, folder) for skip in (False, True)}
        print(f"A pass of {TOKENS:,} tokens. One copy of its logits takes {logits / 1e6:,.0f} MB.")
        print_table(
            ["skip_unlabelled", "Peak", "Of the logits", "Of the peak without"],
            [[skip, f"{n / 1e6:,.0f} MB", f"{n / logits:.2f}", f"{n / peaks[False]:.2f}"] for skip, n in peaks.items()],
        )

        job = Job(args.model, write_chats(args.data, "glaive", folder), folder, "sft", 1, 4, 4, 2048, chat=True)
        job = replace(job, learning_rate=1e-5, llamafactory={"mask_history": True})
        with output_to(LOG):
            rounds = [[timed(job, skip) for skip in (False, True)] for _ in range(args.rounds)]
    speeds = [tokens_per_second(list(meters)) for meters in zip(*rounds, strict=True)]
    print(f"{args.model} on glaive with mask_history")
    rows = [
        [skip, f"{speed:.0f}", f"{speed / speeds[0]:.2f}×"] for skip, speed in zip((False, True), speeds, strict=True)
    ]
    print_table(["skip_unlabelled", "Real tokens/s", "Speed"], rows)


if __name__ == "__main__":
    main()
