"""Applies a packing strategy: which piece of which sample goes into which pack."""

from dataclasses import dataclass, replace

import numpy as np

from ...arrays import Ints, ranges
from .bfd import pack

Piece = tuple[int, int, int]


@dataclass(frozen=True)
class Pieces:
    """Piece `i` is the tokens `start[i]:stop[i]` of `sample[i]`. Pack `p` holds pieces `offsets[p]:offsets[p + 1]`."""

    sample: Ints
    start: Ints
    stop: Ints
    offsets: Ints

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def of(self, index: int) -> list[Piece]:
        part = slice(self.offsets[index], self.offsets[index + 1])
        return list(zip(self.sample[part].tolist(), self.start[part].tolist(), self.stop[part].tolist(), strict=True))

    @property
    def tokens(self) -> Ints:
        """How many each pack holds."""
        ends: Ints = np.append(0, (self.stop - self.start).cumsum())[self.offsets]
        return np.diff(ends)

    @property
    def cut_tokens(self) -> int:
        """The tokens that were parted from the start of their sample."""
        return int((self.stop - self.start)[self.start > 0].sum())

    @property
    def split_samples(self) -> int:
        return len(np.unique(self.sample[self.start > 0]))

    def evened(self, unit: int, before: int = 0, fill: bool = True) -> "Pieces":
        """Halve packs until their count, with `before` others, is a multiple of `unit`. `fill` allows empty ones."""
        offsets = self.offsets
        while missing := -(before + len(offsets) - 1) % unit:
            counts = np.diff(offsets)
            fullest = np.argsort(-counts, kind="stable")[:missing]
            fullest = fullest[counts[fullest] > 1]
            if not len(fullest) and not fill:
                break
            added = offsets[fullest] + counts[fullest] // 2 if len(fullest) else offsets[-1:].repeat(missing)
            offsets = np.sort(np.concatenate([offsets, added]))
        return replace(self, offsets=offsets)


def lay_out(lengths: Ints, capacity: int, strategy: str) -> Pieces:
    """Under `bfd`, a sample above the capacity stays whole in a pack of its own."""
    sample = np.flatnonzero(lengths)
    sizes = lengths[sample]
    if strategy == "wrapped":
        return _wrapped(sample, sizes, capacity)
    start, stop = np.zeros_like(sizes), sizes
    if strategy == "bfd_split":
        parts = -(-sizes // capacity)
        sample, start = sample.repeat(parts), ranges(start, parts) * capacity
        stop = np.minimum(start + capacity, lengths[sample])
    packs = pack(np.minimum(stop - start, capacity), capacity)
    return Pieces(sample[packs.indices], start[packs.indices], stop[packs.indices], packs.offsets)


def _wrapped(sample: Ints, sizes: Ints, capacity: int) -> Pieces:
    bounds = np.append(0, sizes.cumsum())
    blocks = np.append(np.arange(0, bounds[-1], capacity), bounds[-1])
    cuts = np.union1d(bounds, blocks)
    owner = bounds.searchsorted(cuts[:-1], side="right") - 1
    return Pieces(sample[owner], cuts[:-1] - bounds[owner], cuts[1:] - bounds[owner], cuts.searchsorted(blocks))
