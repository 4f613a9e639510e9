"""Plans one optimizer step, without a tensor. Training and `smartpad plan --data` both come through here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from ..arrays import Ints
from ..config.facts import RunFacts
from ..config.values import whole_number
from ..families.decoders import support_of_layers
from ..planning.rounding import Rounding, round_up
from ..planning.strategy import Strategy
from ..samples.trie import Trie
from .layout import AllReduceMax, HostBatchStats, PassPlan, StepLayout
from .memory import Load
from .planner import Cut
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


@dataclass(frozen=True)
class Share:
    """One rank's samples, yet to be cut into passes."""

    pool: Pool
    """It has the samples of all ranks, and the micro-batches of this one."""
    drawn: Ints
    samples: Ints
    layout: StepLayout

    def cut(self, limits: Limits | None, all_reduce_max: AllReduceMax = list) -> list[PassPlan]:
        pool, lengths = self.pool, self.lengths
        if pool.padded_size:
            return [self.layout.one_pass(lengths, pool.padded_size)]
        if limits is None:
            return self.layout.as_many_as_drawn(lengths, pool.sizes)
        stats = HostBatchStats(limits.largest_micro_batch, self._as_drawn.padding)
        sizes = () if pool.padded_sizes and self.samples is not self.drawn else pool.sizes
        return self.layout.merged(lengths, sizes, limits.budget, stats, all_reduce_max)

    def cuts(self, largest: int, load_of: Callable[[PassPlan], Load]) -> Cut[PassPlan]:
        """For the planner. `largest` is the host's largest micro-batch."""
        multiple, patches = self.layout.rounding.multiple, self.layout.patches
        padded = self.lengths.size * round_up(int(self.lengths.max()), multiple)
        whole = padded + (0 if patches is None else int(patches.sum())) + multiple
        return Cut(cache(lambda budget: self.cut(Limits(budget, largest))), load_of, max(whole, largest))

    @cached_property
    def lengths(self) -> Ints:
        return self.pool.lengths[self.samples]

    @cached_property
    def _as_drawn(self) -> HostBatchStats:
        return self.layout.drawn(self.pool.lengths[self.drawn], self.pool.sizes)


def layout_of(
    strategy: Strategy, rounding: Rounding, facts: RunFacts, sizes: Sequence[int], full_logits: bool
) -> StepLayout:
    """`sizes` are those that were chosen for a compiled model."""
    host_multiple, rounding = rounding.fixed or facts.host_multiple, replace(rounding, fixed=None)
    layout = StepLayout(rounding, strategy.layout == "flatten", host_multiple, full_logits=full_logits)
    shares = strategy.uses("share") and strategy.settings.share_prefixes
    square = _SQUARE_IN_WIDTHS * (whole_number(facts.model.text.get("hidden_size")) or 0) or layout.square
    layout = replace(layout, shared_cost=1) if support_of_layers(facts.model.text).mixers else layout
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
    shares = [share for pool in pools for share in share_out(pool, layout, limits is not None, rank)]
    asked: list[Sequence[int]] = []

    def ask(values: Sequence[int]) -> Sequence[int]:
        asked.append(values)
        return values

    if len(shares) > 1 and limits:  # Each rank asks once, so a first round finds the answer.
        for share in shares:
            share.cut(limits, ask)
    agree = (lambda _: np.max(asked, axis=0).tolist()) if asked else all_reduce_max
    return [StepPlan(share.samples, share.cut(limits, agree)) for share in shares]


def share_out(pool: Pool, layout: StepLayout, merges: bool, rank: int | None) -> list[Share]:
    """The share of `rank`, or that of each."""
    sizes = np.reshape(pool.sizes, (pool.ranks, -1))
    drawn = assigned = np.split(np.arange(len(pool.lengths)), sizes.sum(axis=1).cumsum()[:-1])
    # Only a budget could cut other samples into packs again.
    if pool.ranks > 1 and (merges or not pool.padded_sizes):
        trie = _layout_for(pool, np.concatenate(drawn), layout).trie
        if pool.padded_sizes:
            assigned = assign_packs_to_ranks(pool.lengths, trie, drawn, layout.square)
        else:
            assigned = assign_to_ranks(pool.lengths, trie, pool.ranks)
    shares = []
    for number in range(pool.ranks) if rank is None else [rank]:
        padded_sizes = pool.padded_sizes[number * sizes.shape[1] :][: sizes.shape[1]]
        own = replace(pool, sizes=sizes[number].tolist(), padded_sizes=padded_sizes)
        shares.append(Share(own, drawn[number], assigned[number], _layout_for(own, assigned[number], layout)))
    return shares


def _layout_for(pool: Pool, samples: Ints, layout: StepLayout) -> StepLayout:
    lengths, trie = pool.lengths[samples], pool.trie if layout.shares else None
    if trie and len(samples) < len(pool.lengths):
        trie = trie.of(np.arange(pool.lengths.size).reshape(pool.lengths.shape)[samples].ravel())
    ends, patches = (table if table is None else table[samples] for table in (pool.ends, pool.patches))
    worthwhile = trie and trie.worthwhile(int(lengths.sum()), layout.shares is True)
    return replace(layout, trie=worthwhile, ends=ends, patches=patches, padded_sizes=pool.padded_sizes)
