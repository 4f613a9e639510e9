"""`pack` on a million real lengths, beside LightBinPack, TRL, and the packer of this environment's host."""

import argparse
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from harness.hosts import HOST
from smartpad_plugin import pack

from .datasets import SETS, conversations, tokenise
from .report import print_table

CAPACITY, COUNT = 2048, 1_000_000


def timed(work: Callable[[], Any], rounds: int) -> tuple[float, int]:
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        packs = work()
        seconds.append(time.perf_counter() - start)
        count = len(packs)
        del packs
    return median(seconds), count


def packers(lengths: np.ndarray) -> dict[str, tuple[Callable[[], Any], int]]:
    """Each gets its input in the form that it wants, made beforehand."""
    import datasets
    import lightbinpack
    import pyarrow
    from trl import pack_dataset

    listed = lengths.tolist()
    tokens = pyarrow.ListArray.from_arrays(np.append(0, lengths.cumsum()), np.zeros(lengths.sum(), dtype=np.int8))
    rows = datasets.Dataset(pyarrow.table({"input_ids": tokens}), fingerprint="lengths")
    datasets.disable_progress_bars()
    found = {
        "smartpad": (lambda: pack(lengths, CAPACITY), 7),
        "smartpad, list in": (lambda: pack(listed, CAPACITY), 7),
        "smartpad, list in and lists out": (lambda: list(pack(listed, CAPACITY)), 7),
        "LightBinPack (obfd)": (lambda: lightbinpack.obfd(listed, CAPACITY), 7),
        "TRL (bfd; also moves the tokens)": (lambda: pack_dataset(rows, CAPACITY, "bfd"), 1),
    }
    if HOST == "llamafactory":
        from llamafactory.data.processor.processor_utils import greedy_knapsack

        def in_windows() -> list[Any]:
            return [each for at in range(0, COUNT, 1000) for each in greedy_knapsack(listed[at : at + 1000], CAPACITY)]

        return {**found, "LLaMA-Factory (its windows of 1,000)": (in_windows, 3)}
    from axolotl.utils.samplers.multipack import pack_parallel

    pack_parallel(lengths[:100], CAPACITY, 100_000, 200, num_processes=1)  # Compiles it.
    return {**found, "Axolotl (its defaults)": (lambda: pack_parallel(lengths, CAPACITY, 100_000, 200), 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="LLaMA-Factory's data folder")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    chats = [chat for name in SETS for chat in conversations(args.data, name)]
    real = [len(sample["input_ids"]) for sample in tokenise(tokenizer, chats, CAPACITY)]
    many = np.random.default_rng(0).choice(real, 10 * COUNT)
    lengths = many[:COUNT]

    results = {name: timed(*packer) for name, packer in packers(lengths).items()}
    print_table(
        ["Packer", "Seconds", "Against smartpad", "Packs", "Full"],
        [
            [
                name,
                f"{took:.3f}",
                f"{took / results['smartpad'][0]:.1f}×",
                f"{count:,}",
                f"{lengths.sum() / count / CAPACITY:.2%}",
            ]
            for name, (took, count) in results.items()
        ],
    )
    one, ten = (timed(lambda each=each: pack(each, CAPACITY), 7)[0] for each in (lengths, many))
    tracemalloc.start()
    pack(many, CAPACITY)
    peak = tracemalloc.get_traced_memory()[1] + many.nbytes
    print(f"Ten million lengths take {ten / one:.1f}× the time of one million, and {peak / 1e6:.0f} MB with the input.")


if __name__ == "__main__":
    main()
