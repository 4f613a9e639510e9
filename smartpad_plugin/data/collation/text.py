"""The fast path: plain text samples to padded arrays, with no per-token Python."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...arrays import Ints
from .fields import TEXT_FIELDS, fill_value

Sample = Mapping[str, Any]


def text_lengths(samples: Sequence[Sample], ignorable: frozenset[str] = frozenset()) -> list[int] | None:
    """Return the samples' lengths if they are plain text: known fields, each with one value per token.

    An `ignorable` field may be present as long as it is empty.
    """
    lengths = []
    try:
        names = samples[0].keys()
        fields = names & TEXT_FIELDS
        others = names - TEXT_FIELDS
        if not others <= ignorable:
            return None
        for sample in samples:
            length = len(sample["input_ids"])
            if sample.keys() != names:
                return None
            for name in fields:
                if len(sample[name]) != length:
                    return None
            for name in others:
                if sample[name] is not None and len(sample[name]):
                    return None
            lengths.append(length)
    except (AttributeError, KeyError, TypeError):
        return None
    return lengths


def pad_text(
    samples: Sequence[Sample], lengths: list[int], width: int, pad_id: int, pad_type_id: int, left: bool
) -> dict[str, Ints] | None:
    """Pad each field to `width`. Returns None if a field turns out not to hold integers."""
    starts = [width - length for length in lengths] if left else [0] * len(lengths)
    names = [name for name in samples[0] if name in TEXT_FIELDS]
    batch = {}
    for name in names:
        rows = [sample[name] for sample in samples]
        if name == "attention_mask" and all(type(row) is list and row == [1] * len(row) for row in rows):
            batch[name] = _mask(lengths, starts, width)
            continue
        padded = np.empty((len(rows), width), dtype=np.int64)
        if name == "position_ids":
            _number_padding(padded, lengths, left)
        else:
            padded.fill(fill_value(name, pad_id, pad_type_id))
        if not _copy_rows(padded, rows, starts):
            return None
        batch[name] = padded
    # Positions without a mask mark packed samples, and a mask would make models overlook their boundaries.
    if "attention_mask" not in batch and "position_ids" not in batch:
        batch["attention_mask"] = _mask(lengths, starts, width)
    return batch


def _mask(lengths: list[int], starts: list[int], width: int) -> Ints:
    mask = np.zeros((len(lengths), width), dtype=np.int64)
    for index, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        mask[index, start : start + length] = 1
    return mask


def _number_padding(padded: Ints, lengths: list[int], left: bool) -> None:
    # A run of zeros would read as many one-token sequences, which crashes FlashAttention.
    padded[:] = np.arange(padded.shape[1])
    if not left:
        padded -= np.array(lengths)[:, None]


def _copy_rows(padded: Ints, rows: list[Any], starts: list[int]) -> bool:
    memory, width = padded.data, padded.shape[1]
    for index, (row, start) in enumerate(zip(rows, starts, strict=True)):
        if type(row) is list:
            # struct unboxes Python integers twice as fast as NumPy does, and refuses floats.
            try:
                struct.pack_into(f"{len(row)}q", memory, (index * width + start) * 8, *row)
            except (struct.error, TypeError):
                return False
        else:
            values = np.asarray(row)
            if values.ndim != 1 or (values.dtype.kind not in "iub" and values.size):
                return False
            padded[index, start : start + len(values)] = values
    return True
