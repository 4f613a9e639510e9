"""Deals attention heads to the ranks of a Ulysses group, also where the degree does not divide them."""

from functools import cache
from math import gcd
from typing import NamedTuple

import numpy as np

from ...arrays import Ints
from ...planning.rounding import round_up


class Heads(NamedTuple):
    """Each rank gets an equal, consecutive part of `queries` and of `keys`."""

    queries: Ints
    """Which of the model's heads fills each place. Padding repeats a head, and its output is dropped."""
    keys: Ints
    """Which KV head serves each run of `group` places."""
    group: int
    kept: Ints
    """For each of the model's heads, its place."""


@cache
def assign_heads(heads: int, kv_heads: int, degree: int) -> Heads:
    """
    >>> assigned = assign_heads(heads=6, kv_heads=2, degree=4)
    >>> assigned.queries.tolist(), assigned.keys.tolist(), assigned.group
    ([0, 1, 2, 2, 3, 4, 5, 5], [0, 0, 1, 1], 2)
    """
    places, group = np.arange(round_up(heads, degree)), heads // kv_heads
    # Padding within each KV head's run needs the fewest copies of keys, where it comes out even.
    run = group if len(places) % kv_heads else len(places) // kv_heads
    queries = np.minimum(places // run * group + np.minimum(places % run, group - 1), heads - 1)
    local = gcd(len(places) // degree, run)
    return Heads(queries, queries[::local] // group, local, np.unique(queries, return_index=True)[1])
