"""Takes off the padding that samples arrive with, which a pack must not take for tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...arrays import Ints
from ..collation.fields import IGNORE_INDEX
from ..lengths import is_arrow

Sample = Mapping[str, Any]

_ARROW_ROWS = 1000


@dataclass(frozen=True)
class Padding:
    """A sample's attention mask says what is padding. Without one, it is the unlabelled pad ids at either end."""

    pad_id: int | None = None
    bos_id: int | None = None
    eos_id: int | None = None

    @classmethod
    def of(cls, tokenizer: Any) -> "Padding":
        return cls(*(getattr(tokenizer, f"{kind}_token_id", None) for kind in ("pad", "bos", "eos")))

    def remove(self, sample: Sample) -> Sample:
        real = self._real(sample)
        if real is None:
            return sample
        return {name: _pick(value, real) if has_length(value, len(real)) else value for name, value in sample.items()}

    def measure(self, data: Any) -> tuple[Ints, int]:
        """Each sample's length without its padding, and how much padding there is in all."""
        lengths, positions = np.zeros(len(data), dtype=np.int64), 0
        for index, sample in enumerate(_samples(data)):
            real, width = self._real(sample), len(sample["input_ids"])
            lengths[index] = width if real is None else np.count_nonzero(real)
            positions += width
        return lengths, positions - int(lengths.sum())

    def _real(self, sample: Sample) -> NDArray[np.bool_] | None:
        """None if there is no padding."""
        ids, mask, labels = sample["input_ids"], sample.get("attention_mask"), sample.get("labels")
        if has_length(mask, len(ids)):
            mask = np.asarray(mask)
            return None if np.count_nonzero(mask) == len(ids) else mask != 0
        if self.pad_id is None or not len(ids) or self.pad_id not in (ids[0], ids[-1]):
            return None
        text = np.asarray(ids) != self.pad_id
        known = text | (np.asarray(labels) != IGNORE_INDEX) if has_length(labels, len(ids)) else text
        real = np.zeros_like(text)
        if text.any():
            # Where BOS or EOS is the pad token, the one next to the text belongs to it.
            first, last = np.flatnonzero(text)[[0, -1]]
            real[max(first - (self.pad_id == self.bos_id), 0) : last + 1 + (self.pad_id == self.eos_id)] = True
        real |= known
        real = np.logical_or.accumulate(real) & np.logical_or.accumulate(real[::-1])[::-1]
        return None if real.all() else real


def has_length(value: Any, length: int) -> bool:
    return (isinstance(value, list) or getattr(value, "ndim", 0) > 0) and len(value) == length


def _pick(value: Any, real: NDArray[np.bool_]) -> Any:
    return list(compress(value, real.tolist())) if isinstance(value, list) else value[real]


def _samples(data: Any) -> Iterator[Sample]:
    if not (is_arrow(data) and len(data)):
        yield from (data[index] for index in range(len(data)))
        return
    # Views of the table's memory, where indexing would build a Python integer for each token.
    names = [name for name in ("input_ids", "attention_mask", "labels") if name in data[0]]
    for table in data.select_columns(names).with_format("arrow").iter(_ARROW_ROWS):
        for row in zip(*(table[name].to_numpy() for name in names), strict=True):
            yield dict(zip(names, row, strict=True))
