"""Plans an epoch's passes from lengths and ids, by the code that training uses and for all of its ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..arrays import Floats, Ints, ranges
from ..config.facts import RunFacts
from ..planning.rounding import Rounding
from ..planning.strategy import Strategy
from ..step import partition
from ..step.layout import PassPlan, StepLayout
from ..step.memory import Load
from ..step.plan import Limits, Pool, StepPlan, layout_of, plan_step, share_out
from ..step.planner import Planner
from ..step.prefixes import POOL_SIZE
from ..step.sizes import with_sizes
from .data import Data
from .towers import Towers

MOST_SAMPLES = 100_000


@dataclass(frozen=True)
class Epoch:
    """What all ranks compute, in an epoch or in a random choice of its steps. Each table has an entry for each pass."""

    steps: int
    real: int
    positions: Ints
    scores: Floats
    """The pairs of a query and an earlier key in one head. What a mask costs beyond those depends on the kernel."""
    outputs: Ints
    """The positions that reach the output layer, unless it skips those without a label."""
    parts: Ints
    """Those that it could be split into."""
    shared: int = 0
    samples_per_step: int | None = None
    """None for packs, which differ in their samples."""


class Sizing(NamedTuple):
    """How an epoch's passes get their size."""

    planner: Planner | None = None
    """Without one they are no larger than the host's largest micro-batch, as without a GPU or a limit."""
    most_samples: int = MOST_SAMPLES
    """Of a larger set, only some steps are laid out."""


class HostPacks(NamedTuple):
    """For each micro-batch, how many of the samples it holds, and its positions."""

    sizes: Ints
    padded_sizes: Ints


def ranks_of(facts: RunFacts) -> int:
    """How many draw batches of their own."""
    return max(facts.ranks // facts.sharding.shards, 1) if facts.sharding.in_effect else facts.ranks


def step_size(samples: int, facts: RunFacts) -> int:
    return min(facts.micro_batch * facts.accumulation * ranks_of(facts), samples)


def drawn_order(samples: int, facts: RunFacts) -> Ints:
    """On several ranks, accelerate fills the last micro-batches with the first samples again."""
    turn = facts.micro_batch * ranks_of(facts)
    return np.arange(-(-samples // turn) * turn if ranks_of(facts) > 1 else samples) % samples


def laid_out(
    data: Data, facts: RunFacts, strategy: Strategy, rounding: Rounding, sizing: Sizing, packs: HostPacks | None = None
) -> Epoch:
    setting, step = strategy.settings.tokens_per_pass, (facts.micro_batch, facts.accumulation)
    strategy, sizes = with_sizes(strategy, data.lengths[:, 0], *step, rounding.kernel_multiple)
    layout = layout_of(strategy, rounding, facts, sizes, full_logits=not strategy.uses("skip"))
    fixed = sizes[0] if sizes else setting if isinstance(setting, int) else None
    pool, merges = partial(_pool, data, strategy, facts.stage == "rm"), strategy.uses("merge")
    steps, real, shared, floor, loads = 0, 0, 0, 0, list[Load]()
    for ranks in _steps(data, facts, packs, sizing.most_samples):
        drawn = _Drawn.joined(ranks)
        largest = max(
            replace(layout, padded_sizes=own.padded_sizes).drawn(data.lengths[own.samples], own.sizes).largest
            for own in ranks
        )
        media = data.media(drawn.samples)
        floor, degree = max(floor, largest), strategy.degree if strategy.uses("shard") and not media else 1
        load_of = _Loads(facts, degree, data.labelled_share, strategy.uses("skip"))
        if not strategy.uses("regroup") or (media and media.stays.any()):
            batches = drawn.each()
            pools = [pool(batch, 1) for batch in batches]
            in_batches = (data.media(batch.samples) for batch in batches)
            plans = [_in_place(own, layout, towers) for own, towers in zip(pools, in_batches, strict=True)]
        else:
            together = degree if media or strategy.uses("shard") else POOL_SIZE
            groups = [ranks[at : at + together] for at in range(0, len(ranks), together)]
            pools = [pool(_Drawn.joined(group), max(len(group) // degree, 1)) for group in groups]
            budget = fixed or floor
            if sizing.planner and merges and strategy.uses("measure"):
                (first,) = share_out(pools[0], layout, True, 0)  # The ranks' shares are much alike.
                cut = first.cuts(largest, partial(load_of.with_logits, first.lengths))
                budget = replace(sizing.planner, granted=budget).budget(cut, fixed, strategy.uses("grow"))
            plans = plan_step(pools, layout, Limits(budget, largest) if merges else None)
        for lengths, plan in zip((own.lengths for own in pools for _ in range(own.ranks)), plans, strict=True):
            loads += [load_of(lengths[plan.samples], planned) for planned in plan.passes] * degree
            shared += sum(planned.shared for planned in plan.passes)
        steps, real = steps + 1, real + int(data.lengths[drawn.samples].sum())
    columns = ((load.positions, load.attended, load.logits, load.samples if merges else 1) for load in loads)
    positions, scores, outputs, parts = map(np.array, zip(*columns, strict=True))
    samples = None if packs else step_size(len(data.lengths), facts)
    return Epoch(steps, real, positions, scores, outputs, parts, shared, samples)


def causal_scores(lengths: Ints) -> float:
    return float(np.square(lengths, dtype=float).sum()) / 2


def with_logits(load: Load, facts: RunFacts, labelled_share: float, skips: bool) -> Load:
    """`load` has logits at all its outputs. A run that `skips` keeps those with a label. Pairs have lost theirs."""
    skips = (skips or facts.tuning.skips_unlabelled) and not facts.has_pairs
    logits = round(load.logits * labelled_share) if skips else load.logits
    return load._replace(logits=logits * facts.makes_logits, chunked=skips or facts.tuning.chunks_logits)


class _Loads(NamedTuple):
    """Gives a pass's load on each of the `degree` ranks that share it."""

    facts: RunFacts
    degree: int
    labelled_share: float
    skips: bool

    def __call__(self, lengths: Ints, planned: PassPlan) -> Load:
        own, rows, degree = lengths[planned.samples].ravel(), lengths.shape[1], self.degree
        scores = causal_scores(own) if self.facts.tuning.skips_masked and not planned.trie else planned.attended(own)
        on_a_rank = planned.positions(rows) // degree, scores / degree, planned.outputs(rows) // degree
        return Load({}, *on_a_rank, samples=len(planned.samples), size=planned.size(rows))

    def with_logits(self, lengths: Ints, planned: PassPlan) -> Load:
        return with_logits(self(lengths, planned), self.facts, self.labelled_share, self.skips)


class _Drawn(NamedTuple):
    """Some micro-batches, as in `Pool`."""

    samples: Ints
    sizes: list[int]
    padded_sizes: list[int]

    @classmethod
    def joined(cls, parts: list["_Drawn"]) -> "_Drawn":
        sizes, padded_sizes = (
            [*chain.from_iterable(getattr(part, name) for part in parts)] for name in ("sizes", "padded_sizes")
        )
        return cls(np.concatenate([part.samples for part in parts]), sizes, padded_sizes)

    def each(self) -> list["_Drawn"]:
        groups = enumerate(partition.as_drawn(self.sizes))
        return [_Drawn(self.samples[group], [len(group)], self.padded_sizes[at : at + 1]) for at, group in groups]


def _steps(data: Data, facts: RunFacts, packs: HostPacks | None, most_samples: int) -> Iterator[list[_Drawn]]:
    """What each rank draws. A large set gets a random choice of steps, and the one with the longest sample."""
    ranks, count, longest = ranks_of(facts), len(data.lengths), int(data.lengths.max(axis=1).argmax())
    if packs is None:
        order, padded_sizes = drawn_order(count, facts), np.zeros(0, np.int64)
        starts = np.arange(0, len(order), facts.micro_batch)
        sizes = np.diff(starts, append=len(order))
    else:
        order, turns = np.arange(count), drawn_order(len(packs.sizes), replace(facts, micro_batch=1))
        starts, sizes, padded_sizes = (table[turns] for table in (packs.sizes.cumsum() - packs.sizes, *packs))
    per_step = facts.accumulation * ranks
    steps = -(-len(sizes) // per_step)
    chosen = np.random.default_rng(0).permutation(steps)[: max(most_samples * steps // count, 1)]
    for step in sorted({*chosen.tolist(), int((starts + sizes > longest).argmax()) // per_step}):
        owns = (slice(step * per_step + rank, (step + 1) * per_step, ranks) for rank in range(ranks))
        yield [
            _Drawn(order[ranges(starts[own], sizes[own])], sizes[own].tolist(), padded_sizes[own].tolist())
            for own in owns
        ]


def _pool(data: Data, strategy: Strategy, scores: bool, drawn: _Drawn, ranks: int) -> Pool:
    """With `scores` the loss reads one position of each row."""
    samples = drawn.samples
    lengths, media, ends = data.lengths[samples], data.media(samples), None
    shares = strategy.uses("share") and not (media and media.both_ways)
    cuts = lengths.shape[1] == 2 and strategy.uses("skip")
    trie = data.trie(samples) if shares or cuts else None
    if cuts and trie:  # What a pair has in common is taken for its prompt.
        prompts = trie.common(*np.arange(lengths.size).reshape(-1, 2).T)[:, None]
        ends = lengths.clip(max=2) if scores else np.minimum(lengths - prompts + 1, lengths)
    return Pool(
        lengths,
        drawn.sizes,
        trie if shares else None,
        ends,
        media.patches if media else None,
        None,
        ranks,
        drawn.padded_sizes,
    )


def _in_place(batch: Pool, layout: StepLayout, media: Towers | None) -> StepPlan:
    layout = replace(layout, flatten=False) if media and media.stays.any() else layout
    padded_size = sum(batch.padded_sizes) or layout.rounding.length(int(batch.lengths.max())) * batch.lengths.size
    return plan_step([replace(batch, padded_size=padded_size)], layout)[0]
