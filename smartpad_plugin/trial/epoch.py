"""Plans an epoch's passes from lengths and ids, by the code that training uses and for all of its ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..arrays import Ints
from ..config.facts import RunFacts
from ..planning.decision import Decision
from ..planning.rounding import Rounding
from ..step import partition
from ..step.layout import PassPlan, StepLayout
from ..step.prefixes import POOL_SIZE, deal
from ..step.sizes import with_sizes
from ..step.trie import Trie
from .data import Data

_MOST_SAMPLES = 100_000


@dataclass(frozen=True)
class Epoch:
    """What all ranks compute, in an epoch or in a random choice of its steps."""

    steps: int
    passes: Ints
    """The positions of each."""
    real: int
    shared: int = 0
    samples_per_step: int | None = None
    """None for packs, which differ in their samples."""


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


def laid_out(data: Data, facts: RunFacts, decision: Decision, rounding: Rounding) -> Epoch:
    """The budget does not grow, as without a card."""
    setting, rows = decision.settings.tokens_per_pass, data.lengths.shape[1]
    budget = setting if isinstance(setting, int) else None
    layout = StepLayout(rounding, decision.layout == "flatten", facts.host_multiple)
    decision, sizes = with_sizes(
        decision, data.lengths[:, 0], facts.micro_batch, facts.accumulation, rounding.kernel_multiple
    )
    if sizes:
        layout, budget = replace(layout, fixed_sizes=sizes), sizes[0]
    planner = _Planner(data, decision, replace(layout, full_logits=not decision.skips_unlabelled), facts.stage == "rm")
    steps, real, shared, floor, passes = 0, 0, 0, 0, []
    for hands, sizes in _steps(data, facts):
        floor = max(floor, *(layout.drawn(data.lengths[hand], sizes).largest for hand in hands))
        shapes = planner.step(hands, sizes, budget or floor)
        steps, real = steps + 1, real + int(data.lengths[hands].sum())
        shared += sum(shape.shared for shape in shapes)
        degree = decision.degree if planner.shards(hands) else 1
        passes += [shape.positions(rows) // degree for shape in shapes for _ in range(degree)]
    return Epoch(steps, np.array(passes), real, shared, step_size(len(data.lengths), facts))


def _steps(data: Data, facts: RunFacts) -> Iterator[tuple[Ints, list[int]]]:
    """Each rank's samples, and the sizes of its micro-batches. A large set gets a random choice of steps."""
    order, ranks, size = drawn_order(len(data.lengths), facts), ranks_of(facts), facts.micro_batch
    per_step = size * facts.accumulation * ranks
    chosen = np.random.default_rng(0).permutation(-(-len(order) // per_step))[: max(_MOST_SAMPLES // per_step, 1)]
    for step in sorted({*chosen.tolist(), int(data.lengths.max(axis=1).argmax()) // per_step}):
        own = order[step * per_step : (step + 1) * per_step]
        hands = own[None] if ranks == 1 else own.reshape(-1, ranks, size).transpose(1, 0, 2).reshape(ranks, -1)
        yield hands, np.diff(np.arange(0, hands.shape[1], size), append=hands.shape[1]).tolist()


@dataclass(frozen=True)
class _Planner:
    data: Data
    decision: Decision
    layout: StepLayout
    scores: bool
    """Whether the loss reads one position of each row."""

    def shards(self, drawn: Ints) -> bool:
        return self.decision.shards and not self.data.media(drawn)

    def step(self, drawn: Ints, sizes: list[int], budget: int) -> list[PassPlan]:
        decision, lengths, media = self.decision, self.data.lengths, self.data.media(drawn)
        if not decision.moves_samples or (media and media.stays.any()):
            return [self._in_place(hand[group]) for hand in drawn for group in partition.as_drawn(sizes)]
        if self.shards(drawn):
            drawn, sizes = drawn.reshape(-1, decision.degree * drawn.shape[1]), sizes * decision.degree
        hands = drawn if media or decision.shards or len(drawn) == 1 else self._traded(drawn)
        layouts = [self._for(hand) for hand in hands]
        if not decision.merges:
            pairs = zip(layouts, hands, strict=True)
            return [shape for layout, hand in pairs for shape in layout.as_many_as_drawn(lengths[hand], sizes)]

        own = [self.layout.drawn(lengths[hand], sizes) for hand in drawn]
        largest = max(each.largest for each in own)
        ranks = zip(layouts, hands, own, strict=True)
        plans = [
            partial(layout.merged, lengths[hand], sizes, budget, replace(each, largest=largest))
            for layout, hand, each in ranks
        ]
        asked: list[Sequence[int]] = []

        def ask(values: Sequence[int]) -> Sequence[int]:
            asked.append(values)
            return values

        alone = [plan(ask) for plan in plans]
        highest = np.max(asked, axis=0).tolist()
        return alone[0] if len(plans) == 1 else [shape for plan in plans for shape in plan(lambda _: highest)]

    def _in_place(self, batch: Ints) -> PassPlan:
        lengths, media = self.data.lengths[batch], self.data.media(batch)
        layout = replace(self.layout, flatten=False) if media and media.stays.any() else self._for(batch)
        return layout.one_pass(lengths, layout.rounding.length(int(lengths.max())) * lengths.size)

    def _traded(self, drawn: Ints) -> Ints:
        pools = [drawn[start : start + POOL_SIZE] for start in range(0, len(drawn), POOL_SIZE)]
        flat = [pool.ravel() for pool in pools]
        dealt = [
            own[deal(self.data.lengths[own], self._for(own).trie, len(pool))]
            for own, pool in zip(flat, pools, strict=True)
        ]
        return np.concatenate(dealt)

    def _for(self, samples: Ints) -> StepLayout:
        lengths, decision, media = self.data.lengths[samples], self.decision, self.data.media(samples)
        layout = replace(self.layout, patches=media.patches if media else None)
        shares = decision.shares and not (media and media.both_ways)
        cuts = lengths.shape[1] == 2 and decision.skips_unlabelled
        trie: Trie | None = self.data.trie(samples) if shares or cuts else None
        if trie is None:
            return layout
        if cuts:  # What a pair has in common is taken for its prompt.
            prompts = trie.common(*np.arange(lengths.size).reshape(-1, 2).T)[:, None]
            layout = replace(
                layout, ends=lengths.clip(max=2) if self.scores else np.minimum(lengths - prompts + 1, lengths)
            )
        insist = decision.settings.share_prefixes is True
        return replace(layout, trie=trie.worthwhile(int(lengths.sum()), insist) if shares else None)
