"""smartpad beside a plain Trainer, through `attach`: its gain, and its cost where there is nothing to gain.

Runs on a CUDA GPU in bf16 if there is one, and otherwise on the CPU with a smaller model.
"""

import argparse
import gc
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from harness.models import build_model, build_tokenizer
from smartpad_plugin import attach

from .datasets import conversations, tokenise
from .meter import Meter, peak_memory, tokens_per_second
from .report import output_to, print_table

GPU = torch.cuda.is_available()
VOCABULARY = 2048
# 32 heads on a GPU, as in Llama-3-8B. The CPU's model is too narrow for that, so the multiple is set by hand.
SHAPE = (
    {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 8}
    if GPU
    else {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 4}
)
LOG = Path("outputs") / "bench-attached.log"


@dataclass(frozen=True)
class Case:
    lengths: list[int]
    micro_batch: int
    accumulation: int
    steps: int
    multiple: int = 32
    settings: dict[str, Any] | None = None
    """None is the plain Trainer."""

    def run(self, tokenizer: Any) -> Meter:
        rng = np.random.default_rng(0)
        rows = [rng.integers(3, VOCABULARY, length).tolist() for length in self.lengths]
        meter = Meter()
        with torch.device("cuda" if GPU else "cpu"):
            model = build_model(vocab_size=VOCABULARY, num_hidden_layers=4, initializer_range=0.02, **SHAPE)
        with tempfile.TemporaryDirectory() as folder, output_to(LOG):
            arguments = TrainingArguments(
                folder,
                per_device_train_batch_size=self.micro_batch,
                gradient_accumulation_steps=self.accumulation,
                max_steps=self.steps * (3 if GPU else 1),
                bf16=GPU,
                save_strategy="no",
                report_to="none",
                dataloader_pin_memory=GPU,
            )
            trainer = Trainer(
                model,
                arguments,
                DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=self.multiple),
                [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids} for ids in rows],
            )
            if self.settings is not None:
                attach(trainer, pad_to_multiple_of=self.multiple, **self.settings)
            meter.follow(trainer)
            trainer.train()
        return meter


def compare(name: str, baseline: Case, ours: Case, tokenizer: Any, rounds: int) -> list[str]:
    meters = [[case.run(tokenizer) for case in (baseline, ours)] for _ in range(rounds)]
    theirs, own = (tokens_per_second(list(runs)) for runs in zip(*meters, strict=True))
    memory = []
    for case in (baseline, ours):
        gc.collect()
        with output_to(LOG), peak_memory() as peak:
            replace(case, steps=min(case.steps, 3)).run(tokenizer)
        memory += peak
    paddings = [f"{meter.padding:.1%}" for meter in meters[0]]
    return [name, *paddings, f"{own / theirs:.3f}×", f"{memory[1] / memory[0]:.2f}×"]


def alpaca_lengths(folder: Path | None) -> tuple[Any, list[int]]:
    if folder is None:
        print("No --data was given, so lengths are drawn from a distribution that resembles alpaca's.")
        return build_tokenizer(["a"]), (20 + np.random.default_rng(0).gamma(1.6, 130, 999).astype(int)).tolist()
    chats = conversations(folder, "alpaca")
    tokenizer = build_tokenizer((text for chat in chats for _, text in chat), VOCABULARY)
    return tokenizer, [len(sample["input_ids"]) for sample in tokenise(tokenizer, chats)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="LLaMA-Factory's data folder")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    tokenizer, alpaca = alpaca_lengths(args.data)
    long = np.random.default_rng(0).integers(256, 4097, 64).tolist()

    cases = {
        "micro-batch 1": Case(alpaca, 1, 8, 5),
        "equal lengths, aligned (256)": Case([256] * 256, 4, 2, 5),
        "equal lengths, not aligned (250)": Case([250] * 256, 4, 2, 5),
        "8 rows of up to 4,096 tokens": Case(long, 8, 1, 2),
    }
    if GPU:  # On a CPU, benchmarks.speed measures these in the real hosts.
        cases |= {f"alpaca, micro-batch {size}": Case(alpaca, size, 32 // size, 5) for size in (4, 8)}
    rows = [
        compare(
            name, case, replace(case, settings={}), tokenizer, 1 if case.lengths is long and not GPU else args.rounds
        )
        for name, case in cases.items()
    ]
    aligned = Case(alpaca, 1, 8, 5, settings={})
    rows.append(
        compare("multiple 32 against 8, micro-batch 1", replace(aligned, multiple=8), aligned, tokenizer, args.rounds)
    )
    print(torch.cuda.get_device_name() if GPU else f"CPU, {torch.get_num_threads()} threads")
    print_table(["Case", "Padding before", "Padding after", "Speed", "Peak memory"], rows)


if __name__ == "__main__":
    main()
