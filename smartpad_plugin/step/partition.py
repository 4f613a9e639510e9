"""Splits one step's samples between ranks and passes. Pure functions over lengths."""

import heapq
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from ..arrays import Ints, ranges
from ..data.packing.bfd import pack

Groups = list[list[int]]

_CUTS_AT_ONCE = 16_384
_PLACES_IN_A_PASS = 32
# A place to cut is kept wherever the widths have fallen to this share.
_ALIKE = 0.97
_FEW_PASSES, _FULL = 16, 0.95


def as_drawn(sizes: Sequence[int]) -> Groups:
    """The host's own micro-batches."""
    return [list(range(end - size, end)) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def assign_to_ranks(costs: Ints, ranks: int, equally_many: bool = True) -> list[Ints]:
    """Give each rank some samples, of about equal cost in all."""
    by_rank: Groups = [[] for _ in range(ranks)]
    heap = [(0, False, rank) for rank in range(ranks)]
    order = np.argsort(-costs, kind="stable")
    for sample, cost in zip(order.tolist(), costs[order].tolist(), strict=True):
        load, _, rank = heapq.heappop(heap)
        by_rank[rank].append(sample)
        if len(by_rank[rank]) * ranks < len(order) or not equally_many:
            heapq.heappush(heap, (load + cost, True, rank))
    return [np.array(rank_samples) for rank_samples in by_rank]


def balance(lengths: Sequence[int], sizes: Sequence[int]) -> Groups:
    """Spread tokens evenly over as many passes as the host has micro-batches. None holds more than its fullest."""
    # The greedy split is nearly always the more even one, but it is not bound to be.
    splits = (_fullest_first(lengths, groups) for groups in (_evenly(lengths, len(sizes)), as_drawn(sizes)))
    return min(splits, key=lambda groups: _tokens(lengths, groups[0]))


def fill(lengths: Sequence[int], capacity: int) -> Groups:
    """Few passes of at most `capacity` tokens. A longer sample gets one of its own."""
    return list(pack(np.minimum(lengths, capacity), capacity))


def fill_evenly(lengths: Sequence[int], capacity: int) -> Groups:
    """As few passes as `fill` gives, as even as the capacity allows."""
    if max(lengths) <= capacity and (groups := _evenly_within(lengths, -(-sum(lengths) // capacity), capacity)):
        return groups
    filled = fill(lengths, capacity)
    return spread(lengths, filled, len(filled), capacity)


def spread(lengths: Sequence[int], filled: Groups, count: int, capacity: int) -> Groups:
    """Turn the result of `fill` into `count` passes, as even as the capacity allows."""
    return _evenly_within(lengths, count, capacity) or halve(lengths, filled, count)


def _evenly_within(lengths: Sequence[int], count: int, capacity: int) -> Groups | None:
    """None if a pass gets too full, and where many are so full that any split is about even."""
    if count > _FEW_PASSES and max(lengths) <= capacity and sum(lengths) > _FULL * count * capacity:
        return None
    groups = _evenly(lengths, count)
    too_full = any(len(group) > 1 and _tokens(lengths, group) > capacity for group in groups)
    return None if too_full else _fullest_first(lengths, groups)


def halve(lengths: Sequence[int], groups: Groups, count: int) -> Groups:
    """Cut the fullest of `groups` in two until there are `count`. Neighbours stay together."""
    groups = list(groups)
    while len(groups) < count:
        groups.sort(key=lambda group: (len(group) > 1, _tokens(lengths, group)))
        middle = len(groups[-1]) // 2
        groups[-1:] = groups[-1][:middle], groups[-1][middle:]
    return _fullest_first(lengths, groups)


def cut_into_rows(
    widths: Sequence[int] | Ints, capacity: float, pass_costs: Ints, reach: Ints, rows_for: Ints | None = None
) -> list[int]:
    """How many of the samples, in their order, go into each pass of padded rows.

    A pass that starts at sample i ends at `reach[i]` or before, and holds at most `capacity` positions. Otherwise a
    new one starts there only if that saves more than `pass_costs[i]` positions of padding. A sample may have a width
    on each of several axes, and a pass of n samples `rows_for[n - 1]` rows.
    """
    count, given = len(widths), np.array(widths).reshape(len(widths), -1)
    heights = np.arange(1, count + 1) if rows_for is None else rows_for
    bounds = _places_to_cut(given.prod(axis=1), capacity, reach)
    runs, last = np.maximum.reduceat(given, bounds[:-1]), bounds.searchsorted(reach[bounds[:-1]], "right") - 1
    cost, following = np.zeros(len(bounds)), [0] * len(runs)
    for run in reversed(range(len(runs))):
        widest = np.maximum.accumulate(runs[run : last[run]]).prod(axis=1)
        padded_sizes = widest * heights[bounds[run + 1 : last[run] + 1] - bounds[run] - 1]
        options = np.arange(max(int(padded_sizes.searchsorted(capacity, "right")), 1), 0, -1)
        costs = padded_sizes[options - 1] + pass_costs[bounds[run]] + cost[run + options]
        cost[run], following[run] = costs.min(), run + int(options[costs.argmin()])
    sizes, run = [], 0
    while run < len(runs):
        sizes.append(int(bounds[following[run]] - bounds[run]))
        run = following[run]
    return sizes


def _places_to_cut(widths: Ints, capacity: float, reach: Ints) -> Ints:
    """Between any two samples, unless a pass holds hundreds: trying every cut would then take quadratic time."""
    if len(widths) < 2 * _PLACES_IN_A_PASS:
        return np.arange(len(widths) + 1)
    widest = np.maximum.accumulate(widths[::-1])[::-1]
    falling, places = -widest.astype(np.float64), [0]
    while (start := places[-1]) < len(widths):
        held = int(min(reach[start] - start, capacity / max(widest[start], 1)))
        alike = int(falling.searchsorted(_ALIKE * falling[start], "right"))
        places.append(max(min(start + held // _PLACES_IN_A_PASS, alike), start + 1))
    return np.array(places)


def _evenly(lengths: Sequence[int], count: int) -> Groups:
    if count == 1:
        return [sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)]
    heap = [(0, 0, index) for index in range(count)]
    groups: Groups = [[] for _ in heap]
    for sample in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        load, held, index = heap[0]
        groups[index].append(sample)
        heapq.heapreplace(heap, (load + lengths[sample], held + 1, index))
    return groups


def _tokens(lengths: Sequence[int], group: list[int]) -> int:
    return sum(map(lengths.__getitem__, group))


def _fullest_first(lengths: Sequence[int], groups: Groups) -> Groups:
    """The first pass of a step has the most memory, because no gradients exist yet."""
    return sorted(groups, key=lambda group: -_tokens(lengths, group))


def regroup_keeping_sizes(widths: Sequence[int], sizes: Sequence[int]) -> Groups:
    """Sort samples among the micro-batches of their own size, which keeps their weight in a mean."""
    groups = as_drawn(sizes)
    for size in set(sizes):
        slots = [index for index, other in enumerate(sizes) if other == size]
        samples = sorted((sample for slot in slots for sample in groups[slot]), key=lambda sample: -widths[sample])
        for turn, slot in enumerate(slots):
            groups[slot] = samples[turn * size : (turn + 1) * size]
    return groups


def regroup(widths: Sequence[int], sizes: Sequence[int]) -> Groups:
    """Cut the sorted samples where that leaves the fewest positions, with no group above the host's largest.

    `widths` are aligned lengths. A group of short samples may get up to four times the host's rows.
    """
    cap = max(len(group) * max(widths[sample] for sample in group) for group in as_drawn(sizes))
    order = np.argsort(-np.asarray(widths), kind="stable")
    count, ordered = len(order), np.asarray(widths, dtype=np.int64)[order]
    # reach[i]: the furthest end of a group that starts at sorted sample i.
    reach = np.minimum(np.arange(count) + np.minimum(cap // ordered.clip(1), 4 * max(sizes)), count)
    latest = [0]
    for _ in sizes:
        latest.append(int(reach[min(latest[-1], count - 1)]))
    if latest.pop() < count:
        return regroup_keeping_sizes(widths, sizes)

    # From the last group to the first. rest[i]: the fewest positions in the groups so far, if they start at i.
    rest, low, high = np.zeros(count + 1, dtype=np.int64), count, count
    cuts = []
    for before in reversed(range(len(sizes))):
        starts = np.arange(max(int(reach.searchsorted(low)), before), min(latest[before], high - 1) + 1)
        ends = _best_ends(ordered[starts], np.maximum(starts + 1, low), np.minimum(reach[starts], high), rest)
        rest[starts] = ordered[starts] * (ends - starts) + rest[ends]
        low, high = int(starts[0]), int(starts[-1])
        cuts.append((low, ends))
    groups, start = [], 0
    for low, ends in reversed(cuts):
        end = int(ends[start - low])
        groups.append(order[start:end].tolist())
        start = end
    return groups


def _best_ends(widths: Ints, first: Ints, last: Ints, rest: Ints) -> Ints:
    """For each width, the lowest end from `first` to `last` that makes `width * end + rest[end]` least.

    Widths fall, so the best ends never do. The ends of a few widths therefore narrow the search for those between.
    """
    stride = 1
    while (last - first).sum() > stride * _CUTS_AT_ONCE:
        stride *= 4
    while True:
        counts = (last - first + 1)[::stride]
        ends = ranges(first[::stride], counts)
        costs = widths[::stride].repeat(counts) * ends + rest[ends]
        best: Ints = np.minimum.reduceat(costs * len(rest) + ends, counts.cumsum() - counts) % len(rest)
        if stride == 1:
            return best
        first = np.maximum(first, best.repeat(stride)[: len(first)])
        last = np.minimum(last, np.append(best[1:], len(rest)).repeat(stride)[: len(last)])
        last[::stride] = best
        stride //= 4
