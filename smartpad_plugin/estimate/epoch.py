"""Plans an epoch's passes from lengths and ids, by the code that training uses and for all of its ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..arrays import Ints, ranges
from ..config.facts import RunFacts
from ..planning.rounding import Rounding
from ..planning.strategy import Strategy
from ..step import partition
from ..step.layout import PassPlan, StepLayout
from ..step.plan import Limits, Pool, StepPlan, layout_of, plan_step
from ..step.prefixes import POOL_SIZE
from ..step.sizes import with_sizes
from .data import Data
from .towers import Towers

_MOST_SAMPLES = 100_000


@dataclass(frozen=True)
class Epoch:
    """What all ranks compute, in an epoch or in a random choice of its steps."""

    steps: int
    passes: Ints
    """The positions of each."""
    real: int
    scores: float
    """The pairs of a query and an earlier key in one head. What a mask costs beyond those depends on the kernel."""
    outputs: int
    """The positions that reach the output layer, unless it skips those without a label."""
    shared: int = 0
    samples_per_step: int | None = None
    """None for packs, which differ in their samples."""


class HostPacks(NamedTuple):
    """For each micro-batch, how many of the samples it holds, and its positions."""

    sizes: Ints
    padded_sizes: Ints


def ranks_of(facts: RunFacts) -> int:
    """How many draw batches of their own."""
    world = facts.world_size or facts.sharding.shards
    return max(world // facts.sharding.shards, 1) if facts.sharding.in_effect else world


def step_size(samples: int, facts: RunFacts) -> int:
    return min(facts.micro_batch * facts.accumulation * ranks_of(facts), samples)


def drawn_order(samples: int, facts: RunFacts) -> Ints:
    """On several ranks, accelerate fills the last micro-batches with the first samples again."""
    turn = facts.micro_batch * ranks_of(facts)
    return np.arange(-(-samples // turn) * turn if ranks_of(facts) > 1 else samples) % samples


def laid_out(
    data: Data, facts: RunFacts, strategy: Strategy, rounding: Rounding, packs: HostPacks | None = None
) -> Epoch:
    """The budget does not grow, as without a GPU."""
    setting, rows = strategy.settings.tokens_per_pass, data.lengths.shape[1]
    budget = setting if isinstance(setting, int) else None
    step = facts.micro_batch, facts.accumulation
    strategy, sizes = with_sizes(strategy, data.lengths[:, 0], *step, rounding.kernel_multiple)
    layout = layout_of(strategy, rounding, facts, sizes, full_logits=not strategy.uses("skip"))
    budget, pool = sizes[0] if sizes else budget, partial(_pool, data, strategy, facts.stage == "rm")
    steps, real, shared, floor, scores, outputs, passes = 0, 0, 0, 0, 0.0, 0, []
    for ranks in _steps(data, facts, packs):
        drawn = _Drawn.joined(ranks)
        largest = max(
            replace(layout, padded_sizes=own.padded_sizes).drawn(data.lengths[own.samples], own.sizes).largest
            for own in ranks
        )
        media = data.media(drawn.samples)
        floor, degree = max(floor, largest), strategy.degree if strategy.uses("shard") and not media else 1
        if not strategy.uses("regroup") or (media and media.stays.any()):
            plans = [_in_place(pool(batch, 1), layout, data.media(batch.samples)) for batch in drawn.each()]
        else:
            together = degree if media or strategy.uses("shard") else POOL_SIZE
            groups = [ranks[at : at + together] for at in range(0, len(ranks), together)]
            pools = [pool(_Drawn.joined(group), max(len(group) // degree, 1)) for group in groups]
            plans = plan_step(pools, layout, Limits(budget or floor, largest) if strategy.uses("merge") else None)
        planned = [pass_plan for plan in plans for pass_plan in plan.passes]
        steps, real = steps + 1, real + int(data.lengths[drawn.samples].sum())
        shared += sum(pass_plan.shared for pass_plan in planned)
        passes += [pass_plan.positions(rows) // degree for pass_plan in planned for _ in range(degree)]
        scores += _scores(planned, data.lengths[drawn.samples], facts)
        outputs += sum(_outputs(pass_plan, rows) for pass_plan in planned)
    samples = None if packs else step_size(len(data.lengths), facts)
    return Epoch(steps, np.array(passes), real, scores, outputs, shared, samples)


def causal_scores(lengths: Ints) -> float:
    return float(np.square(lengths, dtype=float).sum()) / 2


def _scores(planned: list[PassPlan], lengths: Ints, facts: RunFacts) -> float:
    if facts.tuning.skips_masked or any(pass_plan.flat_length for pass_plan in planned):
        return causal_scores(lengths) - sum(
            causal_scores(pass_plan.trie.shared) for pass_plan in planned if pass_plan.trie
        )
    return sum(pass_plan.positions(lengths.shape[1]) * (pass_plan.width or 0) for pass_plan in planned) / 2


def _outputs(planned: PassPlan, rows: int) -> int:
    return rows * len(planned.samples) * (planned.width or 0) or planned.unshared_length or planned.positions(rows)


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


def _steps(data: Data, facts: RunFacts, packs: HostPacks | None) -> Iterator[list[_Drawn]]:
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
    chosen = np.random.default_rng(0).permutation(steps)[: max(_MOST_SAMPLES * steps // count, 1)]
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
