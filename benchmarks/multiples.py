"""Times the multiples from 8 to 128 on a CUDA GPU, in padded rows and flattened."""

import argparse
from pathlib import Path

import torch

from .attached import GPU, Case, alpaca_lengths
from .meter import tokens_per_second
from .report import print_table

MULTIPLES = (8, 16, 32, 64, 128)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="LLaMA-Factory's data folder")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    tokenizer, lengths = alpaca_lengths(args.data)
    rows = []
    for layout in ("host", "flatten"):
        cases = [Case(lengths, 4, 2, 3, multiple, {"batching": layout}) for multiple in MULTIPLES]
        rounds = [[case.run(tokenizer) for case in cases] for _ in range(args.rounds)]
        speeds = [tokens_per_second(list(meters)) for meters in zip(*rounds, strict=True)]
        rows.append([layout, *(f"{speed / speeds[0]:.3f}×" for speed in speeds)])
    print(torch.cuda.get_device_name() if GPU else "CPU", "at micro-batch 4: real tokens per second, against 8")
    print_table(["Layout", *map(str, MULTIPLES)], rows)


if __name__ == "__main__":
    main()
