"""Reads the lengths and ids of the samples in a trainer's data."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np

from ..arrays import Ints
from .collation.fields import IGNORE_INDEX

_ARROW_ROWS = 10_000
_STARTS = ("input_ids", "prompt_ids", "prompt_input_ids", "chosen_input_ids", "chosen_ids")


def is_indexed(data: Any) -> bool:
    is_stream = any(cls.__name__ == "IterableDataset" for cls in type(data).__mro__)  # torch's inherits `__getitem__`.
    return hasattr(data, "__len__") and hasattr(data, "__getitem__") and not is_stream


def is_arrow(data: Any) -> bool:
    """Whether it is a table of the `datasets` library whose samples are its rows, with no transform between."""
    return bool(getattr(data, "format", {}).get("type", "custom") != "custom")


def row_lengths(data: Any, collator: Any, most: int | None = None) -> tuple[Ints, bool]:
    """Return a length for each row of each sample, and whether all samples were read. A pair has two rows.

    Padding that a sample arrives with counts, because a collator keeps it, and so a batch is that wide.
    Where reading is slow, about `most` samples stand for the rest.
    """
    names = getattr(data, "column_names", None) or ()
    columns = [name for name in names if _is_a_row(name)]
    if columns and "prompt_input_ids" not in columns and is_arrow(data):
        import pyarrow.compute

        tables = data.select_columns(columns).with_format("arrow").iter(_ARROW_ROWS)
        parts = [np.stack([pyarrow.compute.list_value_length(table[name]) for name in columns], 1) for table in tables]
        return np.concatenate([np.zeros((0, len(columns)), dtype=np.int64), *parts]), True
    if is_indexed(data):
        stride = -(-len(data) // most) or 1 if most else 1
        rows, whole = [_rows(data[index], collator) for index in range(0, len(data), stride)], stride == 1
    elif hasattr(data, "take"):  # Only a stream of the `datasets` library is known to start again.
        rows = [_rows(sample, collator) for sample in islice(data, most)]
        whole = most is None or len(rows) < most
    else:
        rows, whole = [], False
    return np.array(rows, dtype=np.int64) if rows else np.zeros((0, 1), dtype=np.int64), whole


def row_ids(data: Any, samples: int) -> Iterator[Sequence[int]]:
    """The ids of each row of the first samples."""
    for sample in islice(data, samples):
        yield from (ids for name, ids in sample.items() if _is_a_row(name))


def first_rows(data: Any, collator: Any) -> Iterator[Sequence[int]]:
    """The ids with which each sample begins: its own, or those of a pair's prompt or chosen row."""
    name = next((name for name in _STARTS if name in (getattr(data, "column_names", None) or ())), None)
    if name and is_arrow(data):
        import pyarrow.compute

        for table in data.select_columns([name]).with_format("arrow").iter(_ARROW_ROWS):
            ids = pyarrow.compute.list_flatten(table[name]).to_numpy()
            ends = pyarrow.compute.list_value_length(table[name]).to_numpy().cumsum().tolist()
            yield from (ids[start:end] for start, end in pairwise([0, *ends]))
        return
    for index in range(len(data)):
        sample = data[index]
        if name := next((name for name in _STARTS if isinstance(sample, Mapping) and name in sample), None):
            yield sample[name]
        else:
            batch = collator([sample])
            yield next((batch[name][0] for name in _STARTS if name in batch), ())


def _is_a_row(name: str) -> bool:
    return name.endswith("input_ids") and not name.startswith("kl_")


def _rows(sample: Any, collator: Any) -> list[int]:
    if isinstance(sample, Mapping) and "input_ids" in sample:
        return [len(sample["input_ids"])]
    if isinstance(sample, Mapping) and "chosen_input_ids" in sample and "prompt_input_ids" not in sample:
        return [len(sample["chosen_input_ids"]), len(sample["rejected_input_ids"])]
    batch = collator([sample])
    masks = [mask for name, mask in batch.items() if name.endswith("attention_mask") and not name.startswith("kl_")]
    return [int(row.sum()) for mask in masks for row in mask] or [0]


def label_counts(data: Any, samples: int) -> Ints | None:
    """How many tokens of each of the first samples are predicted, or None if the data has no labels."""
    names = [name for name in next(iter(data), ()) if name in ("labels", "chosen_labels", "rejected_labels")]
    rows = ([sample[name][1:] for name in names] for sample in islice(data, samples))
    counts = (sum(int(np.count_nonzero(np.asarray(labels) != IGNORE_INDEX)) for labels in row) for row in rows)
    return np.fromiter(counts, np.int64) if names else None
