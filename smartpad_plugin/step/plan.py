"""Plans one optimizer step, without a tensor. Training and `smartpad plan --data` both come through here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..arrays import Ints
from ..planning.decision import Decision
from ..planning.rounding import Rounding
from .layout import AllReduceMax, PassPlan, StepLayout
from .prefixes import deal
from .trie import Trie


@dataclass(frozen=True)
class Pool:
    """The samples of the ranks that may trade them, rank by rank. `StepLayout` describes the other fields."""

    lengths: Ints
    sizes: list[int]
    """How many samples each micro-batch of one rank held."""
    trie: Trie | None = None
    ends: Ints | None = None
    patches: Ints | None = None
    area: int | None = None
    """The positions of the micro-batch, where the pool is just one."""


class Limits(NamedTuple):
    """In positions, and the same on every rank."""

    budget: int
    largest_micro_batch: int


class StepPlan(NamedTuple):
    """One rank's share of a pool, and its passes, which number those samples from 0."""

    samples: Ints
    passes: list[PassPlan]


def layout_of(
    decision: Decision, rounding: Rounding, host_multiple: int, sizes: Sequence[int], full_logits: bool
) -> StepLayout:
    """`sizes` are those that were chosen for a compiled model."""
    layout = StepLayout(rounding, decision.layout == "flatten", host_multiple, full_logits=full_logits)
    shares = decision.shares and decision.settings.share_prefixes
    return replace(layout, fixed_sizes=sizes if decision.fixes_sizes else (), shares=shares)


def plan_step(
    pools: Sequence[Pool],
    layout: StepLayout,
    limits: Limits | None = None,
    rank: int | None = None,
    all_reduce_max: AllReduceMax = list,
) -> list[StepPlan]:
    """Deal each pool's samples to its ranks, and cut each rank's into passes. Return the plan of `rank`, or of all.

    Without `limits` there is a pass for each micro-batch. `all_reduce_max` reaches the ranks that plan elsewhere.
    """
    shares: list[tuple[Ints, Callable[[AllReduceMax], list[PassPlan]]]] = []
    for pool in pools:
        drawn = hands = np.arange(len(pool.lengths)).reshape(-1, sum(pool.sizes))
        if len(drawn) > 1:
            hands = deal(pool.lengths, _layout_for(pool, drawn.ravel(), layout).trie, len(drawn))
        for each in range(len(drawn)) if rank is None else [rank]:
            shares.append((hands[each], partial(_passes, pool, drawn[each], hands[each], layout, limits)))
    asked: list[Sequence[int]] = []

    def ask(values: Sequence[int]) -> Sequence[int]:
        asked.append(values)
        return values

    if len(shares) > 1 and limits:  # Each rank asks once, so a first round finds the answer.
        for _, passes in shares:
            passes(ask)
    agree = (lambda _: np.max(asked, axis=0).tolist()) if asked else all_reduce_max
    return [StepPlan(hand, passes(agree)) for hand, passes in shares]


def _passes(
    pool: Pool, drawn: Ints, hand: Ints, layout: StepLayout, limits: Limits | None, all_reduce_max: AllReduceMax
) -> list[PassPlan]:
    own, lengths = _layout_for(pool, hand, layout), pool.lengths[hand]
    if pool.area:
        return [own.one_pass(lengths, pool.area)]
    if limits is None:
        return own.as_many_as_drawn(lengths, pool.sizes)
    stats = replace(layout.drawn(pool.lengths[drawn], pool.sizes), largest=limits.largest_micro_batch)
    return own.merged(lengths, pool.sizes, limits.budget, stats, all_reduce_max)


def _layout_for(pool: Pool, samples: Ints, layout: StepLayout) -> StepLayout:
    lengths, trie = pool.lengths[samples], pool.trie if layout.shares else None
    if trie and len(samples) < len(pool.lengths):
        trie = trie.of(np.arange(pool.lengths.size).reshape(pool.lengths.shape)[samples].ravel())
    ends, patches = (each if each is None else each[samples] for each in (pool.ends, pool.patches))
    worthwhile = trie and trie.worthwhile(int(lengths.sum()), layout.shares is True)
    return replace(layout, trie=worthwhile, ends=ends, patches=patches)
