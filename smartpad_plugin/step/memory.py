"""Bounds the memory of a pass by that of passes which were measured. Pure functions over numbers.

A pass has *counts*, such as its positions, logits, attention scores and image patches. Its memory is a constant plus
something for each of them. So a pass whose every count is at most x times another's takes at most x times its memory,
whatever the model, the loss and the kernels are.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.float64]
"""For each rung of the ladder."""

MOST_READINGS = 64
# For what no count shows, such as the loads of experts.
_MARGIN = 1.04
# A reading stands for a pass whose counts are this close to its own.
_NEAR = 1.12
# And whose rung is, as a share of the ladder. What a recomputed layer would have kept is known only loosely.
_NEAR_RUNGS = 0.025


class Load(NamedTuple):
    """What a pass's time and memory grow with."""

    counts: Mapping[str, float]
    positions: int
    """That the layers compute on this rank."""
    attended: float = 0
    """The pairs of a query and a key that it sees, in one head."""
    logits: int = 0
    """The positions that the output layer reads."""
    chunked: bool = False
    known_bytes: int = 0
    """What it takes besides, and does not grow with its counts."""
    samples: int = 1
    """The parts that it could be split into."""
    size: int = 0
    """What the budget counts."""

    def repeated(self, calls: int) -> "Load":
        """For a loss that runs the model several times."""
        counts = {name: calls * count for name, count in self.counts.items()}
        return self._replace(counts=counts, positions=calls * self.positions, attended=calls * self.attended)


@dataclass
class LayerCall:
    """One call of a layer in a measured pass, which is cut into numbered stretches."""

    layer: int
    is_kept: bool
    is_offloaded: bool
    input_bytes: int
    mlp_bytes: int = 0
    """What its tiles spare at most, if it has any."""
    weight_bytes: int = 0
    """The part of `kept_bytes` that may be copies of weights, and so does not shrink with the pass."""
    kept_bytes: int = 0
    """What it holds if it is kept, beyond its input."""
    forward: int = 0
    backward: int = 0
    """The stretches in which it runs. 0 if no gradient reaches it."""


class Reading(NamedTuple):
    load: Load
    first: bool
    """Whether the pass began without gradients."""
    rung: int
    peaks: Bytes
    """Beyond what was held when it began."""
    floor: Bytes
    """The part of that which a smaller pass may need too."""
    typical: bool = True
    """A run's first step also makes workspaces and, under DeepSpeed, the optimizer's state."""


def peaks_by_rung(stretches: Sequence[int], calls: Sequence[LayerCall], layers: int) -> tuple[Bytes, Bytes]:
    """A reading's `peaks` and `floor`, from the pass's peak in each stretch."""
    rest = np.array(stretches, dtype=np.float64)
    added, fixed = np.zeros((2, 3 * layers + 1, len(stretches)))
    for call in filter(lambda call: call.backward, calls):
        waiting = slice(call.forward + 1, call.backward)
        rest[waiting] -= call.kept_bytes * call.is_kept + call.input_bytes * (not call.is_offloaded)
        added[layers - call.layer, waiting] += call.input_bytes
        added[layers + call.layer + 1, [call.forward, call.backward]] += call.mlp_bytes
        added[3 * layers - call.layer, waiting] += call.kept_bytes + call.mlp_bytes
        fixed[3 * layers - call.layer, waiting] += min(call.weight_bytes, call.kept_bytes)
    return (rest + added.cumsum(axis=0)).max(axis=1), (rest + fixed.cumsum(axis=0)).max(axis=1)


class MemoryModel:
    """
    >>> model, peaks = MemoryModel(), np.array([1000.0])
    >>> model.add(Reading(Load({"positions": 100, "logits": 10}, 100), True, 0, peaks, floor=peaks / 2))
    >>> [round(model.predict(Load({"positions": 50, "logits": logits}, 50), True)[0]) for logits in (5, 30)]
    [780, 3120]
    """

    def __init__(self, gradient_bytes: int = 0) -> None:
        self.readings: list[Reading] = []
        self.gradient_bytes = gradient_bytes
        """What a step's later passes hold from the start, and its first does not."""
        self.surplus = 0.0
        """What the device has lately shown beyond the prediction."""

    def add(self, reading: Reading) -> None:
        readings = self.readings = [*self.readings[1 - MOST_READINGS :], reading]
        names = sorted({name for known in readings for name in known.load.counts})
        self._lines = {name: line for line, name in enumerate(names)}
        counts = np.array([[known.load.counts.get(name, 0) for known in readings] for name in names], dtype=np.float64)
        self._inverses = np.divide(1, counts, out=np.full_like(counts, np.inf), where=counts > 0)
        self._peaks = np.stack([known.peaks for known in readings])
        self._floors = np.stack([known.floor for known in readings])
        self._known_bytes = np.array([known.load.known_bytes for known in readings])
        self._first = np.array([known.first for known in readings])
        self._rungs = np.array([known.rung for known in readings])
        self._typical = np.array([known.typical for known in readings])

    def predict(self, load: Load, first: bool) -> Bytes | None:
        """None if the pass has something that no measured one had."""
        if (ratios := self._ratios(load)) is None:
            return None
        factors = ratios.max(axis=0)
        peaks, floors, more = self._peaks, self._floors, np.maximum(load.known_bytes - self._known_bytes, 0)
        if first:
            more += self.gradient_bytes * ~self._first
        if factors.max() == np.inf:
            if not (usable := factors < np.inf).any():
                return None
            factors, peaks, floors, more = factors[usable], peaks[usable], floors[usable], more[usable]
        bounds = peaks * factors[:, None] + floors * np.maximum(1 - factors, 0)[:, None] + more[:, None]
        return bounds.min(axis=0) * _MARGIN + self.surplus

    def growth(self, load: Load) -> float:
        """How many times as large it is as the reading that comes nearest to covering it."""
        return np.inf if (ratios := self._ratios(load)) is None else float(ratios.max(axis=0).min())

    def has_seen(self, load: Load, first: bool, rung: int) -> bool:
        """Whether a reading is so like this pass that measuring it would tell little."""
        if (ratios := self._ratios(load)) is None:
            return False
        is_near = ratios.max(axis=0, initial=1) <= _NEAR * ratios.min(axis=0, initial=1)
        is_near &= abs(self._rungs - rung) <= len(self._peaks[0]) * _NEAR_RUNGS
        return bool((is_near & self._typical & (self._first == first) & (self._known_bytes == load.known_bytes)).any())

    def _ratios(self, load: Load) -> NDArray[np.float64] | None:
        """Of each of its counts to that of each reading."""
        counts = {name: count for name, count in load.counts.items() if count}
        if not (self.readings and counts and counts.keys() <= self._lines.keys()):
            return None
        return (
            self._inverses.take([self._lines[name] for name in counts], axis=0) * np.array([*counts.values()])[:, None]
        )
