"""Keeps samples that begin alike together, in a pass and on a rank. Pure functions over lengths and a trie.

`lengths` has a line for each sample and a column for each of its rows. The trie numbers the rows line by line.
"""

import heapq
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..arrays import Ints
from ..samples.trie import KEY_COST, Trie
from . import partition

# Samples move within pools of neighbouring ranks, so a step's traffic and planning do not grow with the cluster.
POOL_SIZE = 32
# Packs are full, so a rank that gets other samples may need one more pass. Less than this is not worth it.
_LEAST_GAIN_FOR_PACKS = 0.03


@dataclass(frozen=True)
class Line:
    """A step's samples, in the order in which they are cut into passes. The other fields follow that order."""

    samples: Ints
    tokens: Ints
    within: Ints
    """The tokens that a sample's own rows share."""
    between: Ints
    """The tokens that it shares with the sample before it."""

    def reach(self, capacity: int, key_cost: float = KEY_COST) -> Ints:
        """For each start, the furthest end of a pass within `capacity`. A larger sample gets a pass of its own."""
        spared_within, spared = ((shared * (1 - key_cost)).astype(np.int64) for shared in (self.within, self.between))
        alone = self.tokens - spared_within
        so_far = np.cumsum(alone - spared)
        return np.maximum(so_far.searchsorted(capacity - alone + so_far, "right"), np.arange(len(alone)) + 1)

    def families(self) -> list[Ints]:
        """Runs of samples that have a start in common, as places in the line."""
        return np.split(np.arange(len(self.samples)), np.flatnonzero(self.between == 0)[1:])


def order_by_prefix(lengths: Ints, trie: Trie | None, widths: Ints, kinds: Ints | None = None) -> Line:
    """The highest of `kinds` first, and within a kind the family that has the highest of `widths`."""
    count, rows = lengths.shape
    trie = trie or Trie.apart(lengths.size)
    ranks = trie.rank.reshape(count, rows)
    firsts = np.arange(count) * rows + ranks.argmin(axis=1)
    by_tokens = np.argsort(ranks.min(axis=1))
    begins = trie.with_previous(firsts[by_tokens]) == 0
    widest = np.maximum.reduceat(widths[by_tokens], np.flatnonzero(begins))[begins.cumsum() - 1]
    order = by_tokens[np.lexsort([-widest] if kinds is None else [-widest, -kinds[by_tokens]])]
    within = trie.common(2 * order, 2 * order + 1) if rows == 2 else np.zeros_like(order)
    return Line(order, lengths[order].sum(axis=1), within, trie.with_previous(firsts[order]))


def rows_of(samples: Ints | list[int], rows_per_sample: int) -> Ints:
    """In the order of a batch: all chosen rows of pairs, then all rejected ones."""
    rows: Ints = np.array(samples) * rows_per_sample + np.arange(rows_per_sample)[:, None]
    return rows.ravel()


def assign_to_ranks(lengths: Ints, trie: Trie | None, ranks: int) -> list[Ints]:
    """Give each rank equally many samples, and about equally many tokens to compute."""
    return _assign(lengths, lengths.sum(axis=1), trie, ranks, equally_many=True)


def assign_packs_to_ranks(lengths: Ints, trie: Trie | None, drawn: list[Ints], square: int) -> list[Ints]:
    """Even out the work of ranks that have `drawn` packs. Attention is half the work of `square` tokens in a row."""
    work = lengths[:, 0] + lengths[:, 0] ** 2 // square
    assigned = _assign(lengths, work, trie, len(drawn), equally_many=False)
    gains = _busiest(lengths, work, trie, assigned) < (1 - _LEAST_GAIN_FOR_PACKS) * _busiest(lengths, work, trie, drawn)
    return assigned if gains else drawn


def _assign(lengths: Ints, work: Ints, trie: Trie | None, ranks: int, equally_many: bool) -> list[Ints]:
    if trie is None:
        return partition.assign_to_ranks(work, ranks, equally_many)
    line = order_by_prefix(lengths, trie, lengths.sum(axis=1))
    line = replace(line, tokens=work[line.samples])
    # Where all begin alike, each rank computes that start in any case, and only the rest is left to even out.
    own = line.tokens - line.within - np.maximum(line.between, np.append(line.between[1:], 0))
    choices = partition.assign_to_ranks(own, ranks, equally_many), _assign_families(line, ranks)
    return min(
        ([line.samples[rank_samples] for rank_samples in by_rank] for by_rank in choices),
        key=partial(_busiest, lengths, work, trie),
    )


def _busiest(lengths: Ints, work: Ints, trie: Trie | None, by_rank: list[Ints]) -> int:
    return max(
        int(work[rank_samples].sum()) - (trie.of(rows_of(rank_samples, lengths.shape[1])).saved if trie else 0)
        for rank_samples in by_rank
    )


def _assign_families(line: Line, ranks: int) -> list[Ints]:
    """The largest family first, each to the rank that has the least. What that has no room for goes to the next."""
    added, rooms = line.tokens - line.within - line.between, list(map(len, np.array_split(line.samples, ranks)))
    by_rank: partition.Groups = [[] for _ in range(ranks)]
    heap = [(0, rank) for rank in range(ranks)]
    for family in sorted(line.families(), key=lambda family: -added[family].sum()):
        while len(family):
            load, rank = heapq.heappop(heap)
            taken, family = np.split(family, [rooms[rank] - len(by_rank[rank])])
            by_rank[rank] += taken.tolist()
            if len(by_rank[rank]) < rooms[rank]:
                heapq.heappush(heap, (load + int(added[taken].sum() + line.between[taken[0]]), rank))
    return [np.array(rank_samples) for rank_samples in by_rank]
