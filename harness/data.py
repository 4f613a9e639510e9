"""Synthetic instruction data whose lengths vary about as much as real data's do.

`python -m harness.data` rewrites the sample that ships in configs/data.
"""

import json
import random
from itertools import pairwise
from pathlib import Path

SAMPLE = Path(__file__).parents[1] / "configs" / "data" / "sample.json"

_WORDS = ("amber", "brook", "cedar", "dune", "ember", "fern", "grove", "heath", "isle", "lark", "moss", "reed")


def instructions(count: int, seed: int = 0, scale: float = 12.0) -> list[dict[str, str]]:
    """Rows in the Alpaca format. `scale` is the mean number of items in an answer."""
    rng = random.Random(seed)
    return [_task(rng, 2 + int(min(rng.expovariate(1 / scale), 4 * scale))) for _ in range(count)]


def preferences(count: int, seed: int = 0, scale: float = 8.0) -> list[dict[str, str]]:
    """Each rejected answer belongs to another question."""
    rows = instructions(count + 1, seed, scale)
    return [
        {**row, "system": "", "chosen": row["output"], "rejected": other["output"]} for row, other in pairwise(rows)
    ]


def dialogues(count: int) -> list[dict]:
    return as_dialogues(preferences(count))


def as_dialogues(pairs: list[dict[str, str]]) -> list[dict]:
    """Preference pairs as lists of messages."""

    def turns(row: dict[str, str], side: str) -> list[dict[str, str]]:
        return [{"role": "user", "content": row["instruction"]}, {"role": "assistant", "content": row[side]}]

    return [
        {"prompt": row["instruction"], "chosen": turns(row, "chosen"), "rejected": turns(row, "rejected")}
        for row in pairs
    ]


def reward(completions: list[str], **_: object) -> list[float]:
    return [float(len(completion)) for completion in completions]


def write(path: Path, rows: list[dict]) -> Path:
    path.write_text("[\n" + ",\n".join(json.dumps(row) for row in rows) + "\n]\n", encoding="utf-8")
    return path


def _task(rng: random.Random, size: int) -> dict[str, str]:
    start = rng.randint(2, 40)
    kind = rng.randrange(3)
    if kind == 0:
        question, answer = f"Count from {start} to {start + size - 1}.", range(start, start + size)
    elif kind == 1:
        question, answer = f"List the first {size} multiples of {start}.", range(start, start * size + 1, start)
    else:
        words = rng.choices(_WORDS, k=size)
        question, answer = f"Sort these words: {' '.join(words)}.", sorted(words)
    return {"instruction": question, "input": "", "output": ", ".join(map(str, answer)) + "."}


if __name__ == "__main__":
    write(SAMPLE, instructions(256, scale=24))
