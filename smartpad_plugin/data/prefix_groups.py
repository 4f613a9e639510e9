"""Finds the samples of a data set that begin alike, and shuffles them so that they stay in one step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import Ints, ranges
from .packing.bfd import pack

Ids = Sequence[int] | NDArray[np.integer[Any]]

# A sample is kept as two bytes for each block of this many tokens, so that a large set fits into RAM.
_BLOCK = 16
# A group has at least so many blocks in common beyond those of the whole set.
_LEAST_BLOCKS = 2
_WEIGHTS = np.random.default_rng(0).integers(1 << 62, size=_BLOCK) | 1


@dataclass(frozen=True)
class PrefixGroups:
    """
    >>> prompt, first, second = [7] * 100, [8] * 50, [9] * 50
    >>> groups = PrefixGroups.of([prompt + first, prompt + second, prompt + first + [3], prompt + second + [4]])
    >>> sorted(sorted(step) for step in groups.order(step=2, seed=0).reshape(2, 2).tolist())
    [[0, 2], [1, 3]]
    """

    samples: Ints
    """Sorted so that each has the most in common with its neighbours."""
    common: Ints
    """The blocks that each has in common with the next, beyond those of the whole set."""

    @classmethod
    def of(cls, rows: Iterable[Ids]) -> "PrefixGroups":
        keys = list(map(_key, rows))
        samples = sorted(range(len(keys)), key=keys.__getitem__)
        common = np.array([_common_blocks(keys[one], keys[other]) for one, other in pairwise(samples)], dtype=np.int64)
        return cls(np.array(samples, dtype=np.int64), common - (common.min() if len(common) else 0))

    @property
    def are_found(self) -> bool:
        return bool((self.common >= _LEAST_BLOCKS).any())

    def order(self, step: int, seed: int) -> Ints:
        """Every sample once. Each run of `step` holds whole groups where those fit. Only the last may be shorter."""
        rng = np.random.default_rng(seed)
        sizes = self._sizes(step, rng)
        packs = pack(sizes, step, seed)
        places = ranges((sizes.cumsum() - sizes)[packs.indices], sizes[packs.indices])
        filled = np.diff(np.append(0, sizes[packs.indices].cumsum())[packs.offsets])
        # The steps that whole groups do not fill are laid end to end, and cut anew.
        places = places[np.argsort((filled < step).repeat(filled), kind="stable")]
        steps, rest = np.split(self.samples[places], [len(places) - len(places) % step])
        return np.append(rng.permutation(steps.reshape(-1, step)), rest)

    def _sizes(self, most: int, rng: np.random.Generator) -> Ints:
        """Cuts `samples` into groups. Neighbours join while they fit, first those that have the most in common."""
        count, joints = len(self.samples), rng.permutation(np.flatnonzero(self.common >= _LEAST_BLOCKS))
        other_end, is_last = list(range(count)), np.ones(count, dtype=bool)
        for joint in joints[np.argsort(-self.common[joints], kind="stable")].tolist():
            first, last = other_end[joint], other_end[joint + 1]
            if last - first < most:
                other_end[first], other_end[last], is_last[joint] = last, first, False
        return np.diff(np.flatnonzero(is_last), prepend=-1)


def repeated_tokens(rows: Iterable[Ids]) -> int:
    """How many tokens, in whole blocks, are in a long start that another row has too. Its first copy does not count."""
    common = (_common_blocks(one, other) for one, other in pairwise(sorted(map(_key, rows))))
    return _BLOCK * sum(blocks for blocks in common if blocks >= _LEAST_BLOCKS)


def _key(ids: Ids) -> bytes:
    blocks = np.asarray(ids[: len(ids) - len(ids) % _BLOCK], dtype=np.int64).reshape(-1, _BLOCK)
    return (blocks @ _WEIGHTS >> 48).astype(np.int16).tobytes()


def _common_blocks(one: bytes, other: bytes) -> int:
    length = min(len(one), len(other))
    differing = int.from_bytes(one[:length], "big") ^ int.from_bytes(other[:length], "big")
    return (8 * length - differing.bit_length()) // 16
