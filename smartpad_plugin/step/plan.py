"""Plans one optimizer step, without a tensor. Training and `smartpad plan --data` both come through here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..arrays import Ints
from ..config.facts import RunFacts
from ..config.values import whole_number
from ..planning.rounding import Rounding
from ..planning.strategy import Strategy
from ..samples.trie import Trie
from .layout import AllReduceMax, PassPlan, StepLayout
from .prefixes import assign_packs_to_ranks, assign_to_ranks

# A Llama's layer has about 13 × width² weights, and its causal attention multiplies width × length for each token.
_SQUARE_IN_WIDTHS = 12


@dataclass(frozen=True)
class Pool:
    """The samples of the ranks that may trade them, rank by rank. `StepLayout` describes the other fields."""

    lengths: Ints
    sizes: list[int]
    """How many samples each micro-batch held."""
    trie: Trie | None = None
    ends: Ints | None = None
    patches: Ints | None = None
    padded_size: int | None = None
    """The positions of the micro-batch, where the pool is just one."""
    ranks: int = 1
    padded_sizes: Sequence[int] = ()


class Limits(NamedTuple):
    """In positions, and the same on every rank."""

    budget: int
    largest_micro_batch: int


class StepPlan(NamedTuple):
    """One rank's share of a pool, and its passes, which number those samples from 0."""

    samples: Ints
    passes: list[PassPlan]


def layout_of(
    strategy: Strategy, rounding: Rounding, facts: RunFacts, sizes: Sequence[int], full_logits: bool
) -> StepLayout:
    """`sizes` are those that were chosen for a compiled model."""
    host_multiple, rounding = rounding.fixed or facts.host_multiple, replace(rounding, fixed=None)
    layout = StepLayout(rounding, strategy.layout == "flatten", host_multiple, full_logits=full_logits)
    shares = strategy.uses("share") and strategy.settings.share_prefixes
    square = _SQUARE_IN_WIDTHS * (whole_number(facts.model.text.get("hidden_size")) or 0) or layout.square
    return replace(layout, fixed_sizes=sizes if strategy.fixes_sizes else (), shares=shares, square=square)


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
        sizes = np.reshape(pool.sizes, (pool.ranks, -1))
        drawn = by_rank = np.split(np.arange(len(pool.lengths)), sizes.sum(axis=1).cumsum()[:-1])
        # Only a budget could cut other samples into packs again.
        if pool.ranks > 1 and (limits or not pool.padded_sizes):
            trie = _layout_for(pool, np.concatenate(drawn), layout).trie
            by_rank = (
                assign_packs_to_ranks(pool.lengths, trie, drawn, layout.square)
                if pool.padded_sizes
                else assign_to_ranks(pool.lengths, trie, pool.ranks)
            )
        for number in range(pool.ranks) if rank is None else [rank]:
            own = replace(
                pool,
                sizes=sizes[number].tolist(),
                padded_sizes=pool.padded_sizes[number * sizes.shape[1] :][: sizes.shape[1]],
            )
            shares.append((by_rank[number], partial(_passes, own, drawn[number], by_rank[number], layout, limits)))
    asked: list[Sequence[int]] = []

    def ask(values: Sequence[int]) -> Sequence[int]:
        asked.append(values)
        return values

    if len(shares) > 1 and limits:  # Each rank asks once, so a first round finds the answer.
        for _, passes in shares:
            passes(ask)
    agree = (lambda _: np.max(asked, axis=0).tolist()) if asked else all_reduce_max
    return [StepPlan(rank_samples, passes(agree)) for rank_samples, passes in shares]


def _passes(
    pool: Pool, drawn: Ints, rank_samples: Ints, layout: StepLayout, limits: Limits | None, all_reduce_max: AllReduceMax
) -> list[PassPlan]:
    """`pool` has the samples of all ranks, and the micro-batches of one."""
    own, lengths = _layout_for(pool, rank_samples, layout), pool.lengths[rank_samples]
    if pool.padded_size:
        return [own.one_pass(lengths, pool.padded_size)]
    if limits is None:
        return own.as_many_as_drawn(lengths, pool.sizes)
    stats = replace(own.drawn(pool.lengths[drawn], pool.sizes), largest=limits.largest_micro_batch)
    return own.merged(
        lengths,
        () if pool.padded_sizes and rank_samples is not drawn else pool.sizes,
        limits.budget,
        stats,
        all_reduce_max,
    )


def _layout_for(pool: Pool, samples: Ints, layout: StepLayout) -> StepLayout:
    lengths, trie = pool.lengths[samples], pool.trie if layout.shares else None
    if trie and len(samples) < len(pool.lengths):
        trie = trie.of(np.arange(pool.lengths.size).reshape(pool.lengths.shape)[samples].ravel())
    ends, patches = (table if table is None else table[samples] for table in (pool.ends, pool.patches))
    worthwhile = trie and trie.worthwhile(int(lengths.sum()), layout.shares is True)
    return replace(layout, trie=worthwhile, ends=ends, patches=patches, padded_sizes=pool.padded_sizes)
