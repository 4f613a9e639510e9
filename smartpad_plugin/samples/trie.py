"""Finds the starts that rows of tokens have in common, in time proportional to the tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from ..arrays import Ints

# Under `share_prefixes: auto`. A shorter start, such as a chat template's, does not repay gathering its keys.
SHORTEST_START = 32
LEAST_GAIN = 0.08
# A shared token has no activations of its own. Its gathered key and value take at most this share of their memory.
KEY_COST = 0.25


@dataclass(frozen=True)
class Trie:
    """A trie, walked depth first: each row takes its start from the row before it, and computes only the rest.

    >>> trie = build_trie([np.array(row) for row in ([5, 6, 7], [9], [5, 6, 8, 8])])
    >>> [places.tolist() for places in trie.places(np.array([3, 1, 4]))]
    [[0, 1, 2], [5], [0, 1, 3, 4]]
    """

    order: Ints
    """The rows, sorted by their tokens."""
    shared: Ints
    """For each of `order`, how many tokens it takes from the one before."""

    @classmethod
    def apart(cls, rows: int) -> "Trie":
        return cls(np.arange(rows), np.zeros(rows, dtype=np.int64))

    @cached_property
    def rank(self) -> Ints:
        """Where each row is in `order`."""
        return np.argsort(self.order)

    @cached_property
    def saved(self) -> int:
        return int(self.shared.sum())

    def worthwhile(self, tokens: int, insist: bool) -> "Trie | None":
        """What is worth sharing among rows that have `tokens` in all. With `insist`, everything is."""
        kept = self if insist else replace(self, shared=np.where(self.shared >= SHORTEST_START, self.shared, 0))
        return kept if kept.saved > (0 if insist else LEAST_GAIN * tokens) else None

    def common(self, rows: Ints, others: Ints) -> Ints:
        """How many tokens each of `rows` shares with its counterpart, which is another row."""
        bounds = np.sort(self.rank[np.stack([rows, others], axis=1)], axis=1).ravel() + 1
        return np.minimum.reduceat(np.append(self.shared, 0), bounds)[::2]

    def with_previous(self, rows: Ints) -> Ints:
        """How many tokens each of `rows` shares with the one before it."""
        return np.append(0, self.common(rows[1:], rows[:-1]))

    def of(self, rows: Ints) -> "Trie":
        """The trie of some rows, which it numbers as they are given."""
        order = np.argsort(self.rank[rows])
        return Trie(order, self.with_previous(rows[order]))

    def leaves(self, lengths: Ints) -> Ints:
        """The rows that no other goes on from, in `order`. Of equal rows, that is the last."""
        return self.order[lengths[self.order] > np.append(self.shared[1:], 0)]

    def places(self, lengths: Ints) -> list[Ints]:
        """For each row, where its tokens are in the flat row that holds each node once."""
        found, previous, end = [], self.shared[:0], 0
        for length, shared in zip(lengths[self.order].tolist(), self.shared.tolist(), strict=True):
            previous = np.concatenate([previous[:shared], np.arange(end, end + length - shared)])
            found.append(previous)
            end += length - shared
        return [found[index] for index in self.rank.tolist()]


def build_trie(rows: Sequence[Ints]) -> Trie:
    """A row has an entry for each token: its id, or a line with all that the layers get of it."""
    order = sorted(range(len(rows)), key=lambda row: rows[row].tobytes())
    shared = [0, *(_common_start(rows[before], rows[row]) for before, row in pairwise(order))]
    return Trie(np.array(order), np.array(shared))


def _common_start(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differs = np.append(first[:length] != second[:length], True)
    return int(differs.argmax()) * length // max(len(differs) - 1, 1)
