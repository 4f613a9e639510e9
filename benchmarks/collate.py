"""Collation speed beside transformers, Axolotl and fast-axolotl, on the same batches in one run."""

import argparse
import random
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from axolotl.utils.collators import DataCollatorForSeq2Seq as AxolotlCollator
from transformers import AutoTokenizer, DataCollatorForSeq2Seq

from smartpad_plugin import SmartPadCollator

from .datasets import SETS, conversations, tokenise
from .report import print_table

MULTIPLE = 32
Batch = list[dict[str, Any]]


def fast_axolotl_collator(pad_id: int, convert: Callable[[Any], torch.Tensor]) -> Callable[[Batch], Any]:
    # Imported last, because it replaces Axolotl's modules as it loads.
    from fast_axolotl import pad_sequences

    fills = {"input_ids": pad_id, "attention_mask": 0, "labels": -100}
    return lambda batch: {
        key: convert(pad_sequences([row[key] for row in batch], pad_value=fill, pad_to_multiple_of=MULTIPLE))
        for key, fill in fills.items()
    }


def seconds(collate: Callable[[Batch], Any], batches: list[Batch]) -> float:
    copies = [[dict(row) for row in batch] for batch in batches]  # Axolotl's collator changes its input.
    start = time.perf_counter()
    for batch in copies:
        collate(batch)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="LLaMA-Factory's data folder")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    tokenizer.padding_side = "right"
    pad_id = tokenizer.pad_token_id
    collators = {
        "smartpad": SmartPadCollator(tokenizer, MULTIPLE),
        "transformers": DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=MULTIPLE),
        "Axolotl": AxolotlCollator(tokenizer, pad_to_multiple_of=MULTIPLE),
        "fast-axolotl, torch.tensor": fast_axolotl_collator(pad_id, torch.tensor),
        "fast-axolotl, via NumPy": fast_axolotl_collator(pad_id, lambda x: torch.from_numpy(np.array(x, np.int64))),
    }
    table = []
    for name in SETS:
        rows = tokenise(tokenizer, conversations(args.data, name))
        random.Random(0).shuffle(rows)
        for size in (8, 32):
            batches = [rows[start : start + size] for start in range(0, len(rows) - size + 1, size)]
            for batch in batches:
                ours, *others = (collate([dict(row) for row in batch]) for collate in collators.values())
                for other in others:
                    torch.testing.assert_close(ours, dict(other), rtol=0, atol=0)
            rounds = [[seconds(collate, batches) for collate in collators.values()] for _ in range(args.rounds)]
            own, *peers = map(median, zip(*rounds, strict=True))
            table.append([name, size, f"{own / len(batches) * 1e6:.0f} µs", *(f"{peer / own:.1f}×" for peer in peers)])
    print_table(["Set", "Batch", *collators], table)


if __name__ == "__main__":
    main()
