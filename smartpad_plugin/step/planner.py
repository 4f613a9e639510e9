"""Chooses the plan that takes the least time and fits. It is pure, so training and `smartpad plan` both call it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from .costs import Costs
from .ladder import Ladder
from .memory import Bytes, Load, MemoryModel

AnyPass = TypeVar("AnyPass")

# What an estimate is multiplied by, where a pass can be run again if it was too low.
CAUTION = 1.2
# Each candidate's largest pass is at most this share of that of the one before.
_SHRINKAGE = 0.7
# More memory than the host would take has to gain more than this.
_LEAST_GAIN = 0.01
# Than the best so far. Still smaller passes would only launch more often, and share less.
_CLEARLY_SLOWER = 1.1
# Of a candidate's passes, which are much alike. The winner then has all of its own checked.
_JUDGED_PASSES = 6


@dataclass(frozen=True)
class Cut(Generic[AnyPass]):
    """The ways to cut one step."""

    passes: Callable[[int], Sequence[AnyPass]]
    """Within a budget of positions, the fullest first."""
    load_of: Callable[[AnyPass], Load]
    whole: int
    """A budget that holds the step in one pass."""


class Choice(NamedTuple):
    rung: int
    peak: float
    """Beyond what is held when the pass begins."""
    reserved: float
    """The same, with the allocator's gaps."""
    fits: bool
    is_measured: bool
    """Whether the peak is a bound from measured passes, and not an estimate."""


class _Candidate(NamedTuple):
    """A step, cut within one budget."""

    seconds: float
    """Infinite if a pass that could be split does not fit."""
    size: int
    """Of that pass, or else of the largest that could be split."""
    can_improve: bool
    """Whether smaller passes could keep more layers."""
    share_that_fits: float = 1
    is_sampled: bool = False
    """Whether only some of its passes were judged."""


@dataclass(frozen=True)
class Planner:
    """Both limits are in bytes beyond what is held when the step or the pass begins."""

    costs: Costs
    ladder: Ladder
    hard_limit: float
    """What a pass must fit, by splitting it or by saving less than the host would."""
    growth_limit: float
    """What a pass may take to be larger than the host's, or to keep more layers."""
    granted: int
    """Up to this size, a pass is no larger than the host's."""
    training: bool = True
    memory: MemoryModel = field(default_factory=MemoryModel)
    caution: float = 1
    """What an estimate is multiplied by."""
    gap: float = 0
    """What the allocator reserves besides, as a share of the pass's memory if every layer is checkpointed."""
    trusts_estimates: bool = False
    """Whether an estimate may let a pass take more than the host's."""

    def choose(self, load: Load, first: bool = True, held: float = 0) -> Choice:
        """The highest rung that fits, or else the lowest. `held` is what the step's earlier passes have left."""
        ladder, lowest = self.ladder, self.ladder.lowest_for(load.samples)
        measured = self.memory.predict(load, first)
        peaks = self._estimate(load, first, self.caution) if measured is None else measured
        may_grow = measured is not None or self.trusts_estimates
        reserved = peaks + self.gap * np.minimum(peaks, peaks[ladder.checkpointed])
        fitting = (reserved <= self.growth_limit - held) & may_grow
        if load.size <= self.granted or load.samples == 1:
            fitting[: ladder.host + 1] = reserved[: ladder.host + 1] <= self.hard_limit - held
        (found,) = fitting[lowest : ladder.highest + 1].nonzero()
        rung = lowest + int(found[-1]) if len(found) else lowest
        return Choice(rung, float(peaks[rung]), float(reserved[rung]), len(found) > 0, measured is not None)

    def budget(self, cut: Cut[AnyPass], fixed: int | None = None, may_grow: bool = True) -> int:
        """The fastest. A `fixed` one only gives way where a pass would not fit."""
        if fixed:
            return self._largest(cut, fixed)
        budget, tried = self._fastest(cut, cut.whole if may_grow and self.growth_limit > 0 else self.granted)
        return self._largest(cut, budget) if tried.is_sampled else budget

    def _fastest(self, cut: Cut[AnyPass], most: int) -> tuple[int, _Candidate]:
        """Tries budgets from `most` down to the longest sample."""
        best, winner, least, budget = 1, _Candidate(inf, 0, False), inf, most
        while True:
            tried = self._try(cut, budget, _JUDGED_PASSES)
            if tried.seconds < (least * (1 + _LEAST_GAIN) if winner.size > self.granted else least):
                best, winner, least = budget, tried, min(least, tried.seconds)
            elif tried.seconds < inf and (not tried.can_improve or tried.seconds > least * _CLEARLY_SLOWER):
                return best, winner
            if not tried.size or (not tried.can_improve and tried.size <= self.granted):
                return best, winner
            budget = self._next(budget, tried)

    def _largest(self, cut: Cut[AnyPass], budget: int) -> int:
        while budget > 1 and (tried := self._try(cut, budget)).seconds == inf:
            budget = self._next(budget, tried)
        return budget

    def _next(self, budget: int, tried: _Candidate) -> int:
        size = min(budget, tried.size)
        smaller = max(int(size * min(_SHRINKAGE, tried.share_that_fits)), 1)
        return max(smaller, self.granted) if size > self.granted else smaller

    def _try(self, cut: Cut[AnyPass], budget: int, most_judged: int | None = None) -> _Candidate:
        passes = cut.passes(budget)
        judged = passes if most_judged is None or len(passes) <= 2 * most_judged else _spaced(passes, most_judged)
        total, can_improve, is_alone = 0.0, False, len(passes) == 1
        held, size = 0 if is_alone else self.memory.gradient_bytes, 0
        for load in map(cut.load_of, judged):
            choice = self.choose(load, is_alone, held)
            if load.samples > 1 and not choice.fits:
                room = (self.hard_limit if load.size <= self.granted else self.growth_limit) - held
                # A constant part of the memory, or a loose bound, can make that share far too small.
                return _Candidate(inf, load.size, True, max(room / max(choice.reserved, 1), _SHRINKAGE**4))
            saves = self.ladder.saves(choice.rung) if self.training else None
            total += self.costs.seconds(load, saves, self.ladder.layers)
            highest = self.ladder.highest if choice.is_measured or self.trusts_estimates else self.ladder.host
            if load.samples > 1:
                can_improve, size = can_improve or choice.rung < highest, max(size, load.size)
        return _Candidate(total * len(passes) / len(judged), size, can_improve, is_sampled=judged is not passes)

    def likely_peaks(self, load: Load) -> Bytes:
        """Of a step's first pass, without more than the usual caution."""
        estimate, measured = self._estimate(load, True, CAUTION), self.memory.predict(load, True)
        return estimate if measured is None else np.minimum(measured, estimate)

    def _estimate(self, load: Load, first: bool, caution: float) -> Bytes:
        gradients = self.memory.gradient_bytes if first else 0
        return caution * self.costs.peaks(load, self.ladder, self.training) + gradients


def _spaced(passes: Sequence[AnyPass], count: int) -> list[AnyPass]:
    """The middle one of each of `count` stretches."""
    return [passes[len(passes) * (2 * stretch + 1) // (2 * count)] for stretch in range(count)]
