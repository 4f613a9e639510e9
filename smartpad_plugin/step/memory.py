"""Bounds the memory of a pass by that of passes which were measured. Pure functions over numbers.

A pass has a *load*: counts such as its positions, logits, attention scores and image patches. Its memory is a constant
plus something for each of them. So a pass whose every count is at most x times another's takes at most x times its
memory, whatever the model, the loss and the kernels are.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Load = Mapping[str, float]
Bytes = NDArray[np.float64]
"""For each number of layers that keep their activations, from none to all."""

KNOWN_BYTES = "known bytes"
"""The one count that is in bytes. It is added, and does not scale the rest."""

MOST_READINGS = 64
# For what no count shows, such as the loads of experts.
_MARGIN = 1.04
# A pass is measured unless a reading bounds it this closely.
_NEAR = 1.12


@dataclass
class Recomputation:
    """One call of a checkpointed layer. Kept, it would hold `size` more bytes over these stretches of the pass."""

    layer: int
    first: int = 0
    end: int = 0
    size: int = 0


def peaks_by_kept(stretches: Sequence[int], calls: Sequence[Recomputation], layers: int) -> Bytes:
    """From a pass's peak in each stretch. The last layers are kept first, since the backward pass frees them first.

    >>> peaks_by_kept([1, 2, 5, 9, 8], [Recomputation(0, 1, 4, 6), Recomputation(1, 2, 3, 6)], 2).tolist()
    [9.0, 11.0, 17.0]
    """
    added = np.zeros((layers + 1, len(stretches)))
    for call in calls:
        added[layers - call.layer, call.first : call.end] += call.size
    return (added.cumsum(axis=0) + stretches).max(axis=1)


class Reading(NamedTuple):
    load: Load
    size: int
    """What the budget counts."""
    first: bool
    """Whether the pass began without gradients."""
    kept: int
    peaks: Bytes
    """Beyond what was held when it began. It tells nothing of fewer layers than it kept."""
    typical: bool = True
    """A run's first step also makes workspaces and, under DeepSpeed, the optimizer's state."""


@dataclass
class MemoryModel:
    readings: list[Reading] = field(default_factory=list)
    gradient_bytes: int = 0
    """What a step's later passes hold from the start, and its first does not."""
    surplus: float = 0
    """What the device has lately shown beyond the prediction."""

    def add(self, reading: Reading) -> None:
        self.readings = [*self.readings[1 - MOST_READINGS :], reading]

    def predict(self, load: Load, first: bool) -> Bytes | None:
        """None if the pass has something that no measured one had."""
        bounds = [
            reading.peaks * factor
            + self.gradient_bytes * (first and not reading.first)
            + max(load.get(KNOWN_BYTES, 0) - reading.load.get(KNOWN_BYTES, 0), 0)
            for reading in self.readings
            if (factor := max(1, *_ratios(load, reading.load))) < np.inf
        ]
        return np.min(bounds, axis=0) * _MARGIN + self.surplus if bounds else None

    def has_seen(self, load: Load, first: bool, kept: int) -> bool:
        """Whether a reading is so like this pass that measuring it would tell little."""
        for reading in self.readings:
            is_alike = reading.first == first and reading.load.get(KNOWN_BYTES) == load.get(KNOWN_BYTES)
            if reading.typical and is_alike and reading.kept <= kept:
                ratios = [1, reading.peaks[kept] / max(reading.peaks[reading.kept], 1), *_ratios(load, reading.load)]
                if max(ratios) <= _NEAR * min(ratios):
                    return True
        return False

    def size_within(self, room: float, kept: int) -> float:
        """About the largest pass that takes at most `room` beyond what is held between steps."""
        sizes = (
            reading.size
            * (room - self.surplus - self.gradient_bytes * (not reading.first))
            / max(reading.peaks[kept], 1)
            for reading in self.readings
        )
        return max(sizes, default=0) / _MARGIN


def _ratios(load: Load, known: Load) -> list[float]:
    counts = {name: count for name, count in load.items() if count and name != KNOWN_BYTES}
    return [count / known[name] if known.get(name) else np.inf for name, count in counts.items()]


def most_kept(peaks: Bytes, room: float) -> int:
    """-1 if not even recomputing every layer fits."""
    return int(peaks.searchsorted(room, "right")) - 1
