"""Splits one step's samples between ranks and micro-batches. Pure functions over lengths."""

import heapq
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

Groups = list[list[int]]


def as_drawn(sizes: Sequence[int]) -> Groups:
    """The host's own micro-batches."""
    return [list(range(end - size, end)) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def deal(lengths: NDArray[np.int64], ranks: int) -> NDArray[np.int64]:
    """Give each rank equally many samples and about equally many tokens. Row r holds rank r's indices."""
    hands: Groups = [[] for _ in range(ranks)]
    heap = [(0, rank) for rank in range(ranks)]
    order = np.argsort(-lengths, kind="stable")
    for sample, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        load, rank = heapq.heappop(heap)
        hands[rank].append(sample)
        if len(hands[rank]) * ranks < len(order):
            heapq.heappush(heap, (load + length, rank))
    return np.array(hands)


def balance(lengths: Sequence[int], sizes: Sequence[int]) -> Groups:
    """Spread tokens evenly over the micro-batches, largest first. None holds more than the host's fullest."""
    heap = [(0, 0, index) for index in range(len(sizes))]
    groups: Groups = [[] for _ in sizes]
    for sample in sorted(range(len(lengths)), key=lambda sample: -lengths[sample]):
        load, count, index = heap[0]
        groups[index].append(sample)
        heapq.heapreplace(heap, (load + lengths[sample], count + 1, index))

    def tokens(group: list[int]) -> int:
        return sum(lengths[sample] for sample in group)

    # The greedy split is nearly always the more even one, but it is not bound to be.
    best = min(groups, as_drawn(sizes), key=lambda split: max(map(tokens, split)))
    return sorted(best, key=tokens, reverse=True)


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
    count = len(order)
    rows = np.arange(1, min(count, 4 * max(sizes)) + 1)
    # area[i, r - 1]: the positions of a group that starts at sorted sample i and has r rows.
    area = np.asarray(widths, dtype=np.float64)[order, None] * rows
    ends = np.arange(count)[:, None] + rows
    area[(area > cap) | (ends > count)] = np.inf
    ends = np.minimum(ends, count)

    rest = np.append(np.full(count, np.inf), 0.0)
    cuts = []
    for _ in sizes:
        options = area + rest[ends]
        cuts.append(options.argmin(axis=1) + 1)
        rest = np.append(options.min(axis=1), np.inf)
    if np.isinf(rest[0]):
        return regroup_keeping_sizes(widths, sizes)
    groups, start = [], 0
    for cut in reversed(cuts):
        end = start + int(cut[start])
        groups.append(order[start:end].tolist())
        start = end
    return groups
