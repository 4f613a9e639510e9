"""Picks the few padded lengths that waste least."""

import numpy as np

from ..arrays import Ints
from .rounding import Rounding

_SIMULATED_SAMPLES = 100_000
_MOST_CANDIDATES = 1024


def batch_widths(lengths: Ints, rows: int, sorted_batches: int) -> Ints:
    """Simulate shuffled epochs, and return the longest sample of each micro-batch.

    Samples are sorted within runs of `sorted_batches` micro-batches, as regrouping does within a step.
    """
    rng = np.random.default_rng(0)  # Every rank has to reach the same buckets.
    step = rows * sorted_batches
    epochs = -(-max(_SIMULATED_SAMPLES, step) // len(lengths))
    drawn = rng.permuted(np.tile(lengths, (epochs, 1)), axis=1).ravel()
    steps = drawn[: len(drawn) // step * step].reshape(-1, step)
    return np.sort(steps).reshape(-1, rows).max(axis=1)


def choose_buckets(widths: Ints, longest: int, count: int, rounding: Rounding) -> tuple[int, ...]:
    """Return at most `count` aligned lengths that hold `widths` in the fewest positions. The last holds `longest`."""
    distinct, times = np.unique(widths, return_counts=True)
    aligned = np.array([*(rounding.length(int(width)) for width in distinct), rounding.length(longest)])
    candidates = np.unique(aligned)
    stride = -(-len(candidates) // _MOST_CANDIDATES)
    candidates = candidates[::-stride][::-1]
    held = np.bincount(np.searchsorted(candidates, aligned[:-1]), times, len(candidates)).cumsum()

    # cost[j]: the fewest positions for all widths up to candidate j, when j is the largest bucket so far.
    cost = held * candidates
    added = (held[:, None] - held[None, :]) * candidates[:, None]
    added[np.triu_indices(len(candidates), 1)] = np.inf
    below = []
    for _ in range(min(count, len(candidates)) - 1):
        options = cost[None, :] + added
        below.append(options.argmin(axis=1))
        cost = options.min(axis=1)
    chosen = [len(candidates) - 1]
    for previous in reversed(below):
        chosen.append(int(previous[chosen[-1]]))
    return tuple(sorted({int(candidates[index]) for index in chosen}))
