"""Passes of a few fixed sizes, for a compiled model. Pure functions over lengths."""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from ..arrays import Ints
from ..planning.rounding import round_up
from ..planning.strategy import Strategy
from ..planning.verdict import FEW_SIZES
from .partition import Groups, fill, spread

MOST_SIZES = 4
_CANDIDATES = 16
_SIMULATED_STEPS = 64
# The host draws this many micro-batches within a run's first steps, so their largest is known to fit.
_SURELY_DRAWN = 100
# Larger steps choose sizes for their last few passes only.
_MOST_CHOSEN = 4
# Smaller passes add up to a step more closely, so they are tried while the padding is above this share.
_ENOUGH_PADDING = 0.05
_PARTS_OF_BUDGET = (0.75, 0.5)
# Fewer passes are taken to be worth this share of positions on top of the host's.
_MOST_EXCESS = 0.08
_JUDGED_SAMPLES = 4096


class _Choice(NamedTuple):
    positions: int
    passes: int
    sizes: list[int]


def with_sizes(
    strategy: Strategy, lengths: Ints, micro_batch: int, accumulation: int, multiple: int
) -> tuple[Strategy, list[int]]:
    """The sizes for a strategy that needs them. `auto` keeps the host's layout where they would cost more than it."""
    if not strategy.fixes_sizes:
        return strategy, []
    if not lengths.any():
        return strategy.without("a compiled model needs sizes, and the data's lengths are not known", "merge"), []
    settings = strategy.settings
    budget = settings.tokens_per_pass if isinstance(settings.tokens_per_pass, int) else None
    sizes = choose_sizes(lengths, micro_batch, accumulation, multiple, budget)
    excess = _excess(sizes, lengths, micro_batch, accumulation, multiple)
    if excess <= _MOST_EXCESS or budget or settings.layout != "auto":
        return strategy, sizes
    reason = f"{FEW_SIZES} would compute {excess:.0%} more positions than the host on this data"
    return strategy.without(reason, "merge"), []


def _excess(sizes: list[int], lengths: Ints, micro_batch: int, accumulation: int, multiple: int) -> float:
    """Over the positions of the host's padded rows, on other steps than those that the sizes were chosen on."""
    count = -(-_JUDGED_SAMPLES // (micro_batch * accumulation))
    steps = np.random.default_rng(1).choice(np.sort(lengths), (count, accumulation, micro_batch))
    ours = sum(size for step in steps for size, _ in into_sizes(step.ravel().tolist(), sizes, sizes[0], multiple))
    widths: list[int] = steps.max(axis=2).ravel().tolist()
    return ours / (micro_batch * sum(round_up(width, multiple) for width in widths)) - 1


def choose_sizes(lengths: Ints, micro_batch: int, accumulation: int, multiple: int, budget: int | None) -> list[int]:
    """The sizes that leave the least padding on samples of these `lengths`, the largest first.

    The first is at most the budget, or else the host's largest micro-batch. Longer samples add one more at the end.
    """
    rng = np.random.default_rng(0)  # Every rank has to reach the same sizes, also after a resume.
    lengths = np.sort(lengths)
    steps = rng.choice(lengths, (_SIMULATED_STEPS, micro_batch * accumulation)).tolist()
    drawn = micro_batch * round_up(int(rng.choice(lengths, _SURELY_DRAWN * micro_batch).max()), multiple)
    longest = round_up(int(lengths.max()), multiple)
    top = min(max((budget or drawn) // multiple, 1) * multiple, round_up(max(map(sum, steps)), multiple))
    best = _sizes_up_to(top, longest, steps, multiple)
    for part in _PARTS_OF_BUDGET:
        if sum(map(sum, steps)) < (1 - _ENOUGH_PADDING) * best.positions:
            other = _sizes_up_to(round_up(int(top * part), multiple), longest, steps, multiple)
            best = min(best, other) if other.passes <= accumulation * len(steps) else best
    return best.sizes


def _sizes_up_to(top: int, longest: int, steps: list[list[int]], multiple: int) -> _Choice:
    sizes, overflow = [top], [longest] * (longest > top)

    def passes(*more: int) -> list[int]:
        return [size for step in steps for size, _ in into_sizes(step, [*sizes, *more, *overflow], top, multiple)]

    candidates = sorted({round_up(top * part // _CANDIDATES, multiple) for part in range(1, _CANDIDATES)} - {0, top})
    while candidates and len(sizes + overflow) < MOST_SIZES:
        sizes.append(min(candidates, key=lambda size: sum(passes(size))))
        candidates.remove(sizes[-1])
    return _Choice(sum(passes()), len(passes()), sorted(sizes, reverse=True) + overflow)


def into_sizes(
    lengths: Sequence[int], sizes: Sequence[int], budget: int, multiple: int, count: int | None = None
) -> list[tuple[int, list[int]]]:
    """The size and the samples of each pass, with the fewest positions that were found for `count` passes.

    Without a `count` there are as few as the budget allows. Only a sample that is longer than the budget passes it.
    """
    usable = usable_sizes(sizes, budget)
    filled = fill(lengths, usable[0])
    groups = spread(lengths, filled, count or len(filled), usable[0])
    fallback = [(size_for(sum(lengths[sample] for sample in group), sizes, multiple), group) for group in groups]
    given = [size for size, _ in fallback if size > usable[0]]
    given += [usable[0]] * (len(groups) - len(given) - _MOST_CHOSEN)
    for chosen in sorted(combinations_with_replacement(usable, len(groups) - len(given)), key=sum):
        rooms = [*given, *chosen]
        if sum(lengths) <= sum(rooms) < sum(size for size, _ in fallback) and (found := _best_fit(lengths, rooms)):
            return list(zip(rooms, found, strict=True))
    return fallback


def usable_sizes(sizes: Sequence[int], budget: int) -> list[int]:
    """The largest first."""
    return sorted((size for size in sizes if size <= budget), reverse=True) or [min(sizes)]


def size_for(tokens: int, sizes: Sequence[int], multiple: int) -> int:
    return min((size for size in sizes if size >= tokens), default=round_up(tokens, multiple))


def _best_fit(lengths: Sequence[int], rooms: list[int]) -> Groups | None:
    """None if a sample is left over, or a pass stays empty."""
    left = list(rooms)
    groups: Groups = [[] for _ in rooms]
    for sample in sorted(range(len(lengths)), key=lambda sample: -lengths[sample]):
        if not (fitting := [(room, index) for index, room in enumerate(left) if room >= lengths[sample]]):
            return None
        index = min(fitting)[1]
        groups[index].append(sample)
        left[index] -= lengths[sample]
    return groups if all(groups) else None
