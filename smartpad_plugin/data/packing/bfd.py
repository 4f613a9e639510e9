"""Best-fit decreasing, on the histogram of lengths.

Packs that have been filled alike are handled as one run, so the work in Python grows with the number of distinct
lengths and not with the number of samples.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from ...arrays import Ints, positive, ranges, to_lengths

Indices = NDArray[np.integer[Any]]

# Samples are moved in blocks that fit the processor's cache, which keeps the time linear.
_BLOCK = 1 << 16


class Packs(Sequence[list[int]]):
    """Pack `i` holds the samples `indices[offsets[i]:offsets[i + 1]]`."""

    def __init__(self, indices: Indices, offsets: Ints) -> None:
        self.indices = indices
        self.offsets = offsets

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, index: int) -> list[int]: ...
    @overload
    def __getitem__(self, index: slice) -> list[list[int]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        found = range(len(self))[index]
        if isinstance(found, range):
            return [self[number] for number in found]
        return self.indices[self.offsets[found] : self.offsets[found + 1]].tolist()

    def __iter__(self) -> Iterator[list[int]]:
        for first in range(0, len(self), _BLOCK):
            bounds = self.offsets[first : first + _BLOCK + 1]
            indices = self.indices[bounds[0] : bounds[-1]].tolist()
            yield from [indices[start:end] for start, end in pairwise((bounds - bounds[0]).tolist())]

    def __repr__(self) -> str:
        return f"<{len(self)} packs of {len(self.indices)} samples>"


def pack(lengths: Any, capacity: int, seed: int | None = None) -> Packs:
    """Put every index into exactly one pack whose lengths sum to at most `capacity`, in few packs.

    Without a `seed`, the packs with the longest samples come first. With one, the order of the packs and the choice
    among samples of equal length are random, and repeat for that seed.

    >>> list(pack([5, 2, 7, 3, 3], capacity=10))
    [[2, 3], [0, 4, 1]]
    """
    sizes, capacity = to_lengths(lengths), positive("capacity", capacity)
    if not len(sizes):
        return Packs(sizes, np.zeros(1, dtype=np.int64))
    longest = int(sizes.max())
    if longest > capacity:
        raise ValueError(
            f"smartpad: lengths[{int(sizes.argmax())}] is {longest}, above the `capacity` of {capacity}. "
            "Cut or split that sample, or raise the capacity."
        )
    if seed is None:
        order, histogram = _sort(sizes, longest)
        moves, count = _fit(histogram, capacity)
        return _arrange(order, moves, np.arange(count))
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(len(sizes))
    order, histogram = _sort(sizes[shuffled], longest)
    moves, count = _fit(histogram, capacity)
    return _arrange(shuffled[order], moves, rng.permutation(count))


def _sort(sizes: Ints, longest: int) -> tuple[Indices, Iterator[tuple[int, int]]]:
    """Return the indices from longest to shortest, and each length with its count in that order."""
    if longest >= 1 << 16:
        distinct, counts = np.unique(-sizes, return_counts=True)
        return np.argsort(-sizes, kind="stable"), zip((-distinct).tolist(), counts.tolist(), strict=True)

    counts = np.bincount(sizes)[::-1]
    free = counts.cumsum() - counts
    order: Any = np.empty(len(sizes), dtype=np.int32 if len(sizes) < 1 << 31 else np.int64)
    for start in range(0, len(sizes), _BLOCK):
        keys = longest - sizes[start : start + _BLOCK]
        own = np.bincount(keys, minlength=len(free))
        order[ranges(free, own)] = start + keys.astype(np.uint16).argsort(kind="stable")  # A radix sort.
        free += own
    distinct = np.flatnonzero(counts)
    return order, zip((longest - distinct).tolist(), counts[distinct].tolist(), strict=True)


def _fit(histogram: Iterator[tuple[int, int]], capacity: int) -> tuple[Ints, int]:
    """Return the moves and the number of packs. A move is (first pack, packs, samples for each, samples they had)."""
    runs: dict[int, list[tuple[int, int, int]]] = {}  # By room left: (first pack, packs, samples in each).
    rooms: list[int] = []
    moves = []
    opened = 0
    for length, left in histogram:
        while left:
            tightest = bisect_left(rooms, length)
            room = rooms[tightest] if tightest < len(rooms) else capacity
            # The tightest pack stays the tightest, so it takes all that fit.
            per_pack = min(left, room // length) if length else left
            used = left // per_pack
            if tightest == len(rooms):
                first, held = opened, 0
                opened += used
            else:
                first, count, held = runs[room].pop()
                used = min(used, count)
                if used < count:
                    runs[room].append((first + used, count - used, held))
                elif not runs[room]:
                    del runs[room], rooms[tightest]
            moves.append((first, used, per_pack, held))
            left -= used * per_pack
            room -= per_pack * length
            if room not in runs:
                runs[room] = []
                insort(rooms, room)
            runs[room].append((first, used, held + per_pack))
    return np.array(moves), opened


def _arrange(order: Indices, moves: Ints, names: Ints) -> Packs:
    """The moves take the samples in `order`. `names` gives each pack its place in the result."""
    first, used, per_pack, held = moves.T
    change = np.zeros(len(names) + 1, dtype=np.int64)
    np.add.at(change, first, per_pack)
    np.add.at(change, first + used, -per_pack)
    offsets = np.zeros_like(change)
    offsets[1:][names] = change.cumsum()[:-1]
    offsets.cumsum(out=offsets)

    indices = np.empty_like(order)
    taken = np.append(0, (used * per_pack).cumsum())
    for low, high in pairwise(np.unique(np.append(taken.searchsorted(range(0, len(order), _BLOCK)), len(moves)))):
        first, used, per_pack, held = moves[low:high].T
        starts = offsets[names[ranges(first, used)]] + held.repeat(used)
        indices[ranges(starts, per_pack.repeat(used))] = order[taken[low] : taken[high]]
    return Packs(indices, offsets)
