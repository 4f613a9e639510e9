"""Plans an epoch's passes from lengths and ids, by the code that training uses and for all of its ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..arrays import Ints
from ..config.facts import RunFacts
from ..planning.decision import Decision
from ..planning.rounding import Rounding
from ..step import partition
from ..step.layout import StepLayout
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
    step = facts.micro_batch, facts.accumulation
    decision, sizes = with_sizes(decision, data.lengths[:, 0], *step, rounding.kernel_multiple)
    layout = layout_of(decision, rounding, facts.host_multiple, sizes, full_logits=not decision.skips_unlabelled)
    budget, pool = sizes[0] if sizes else budget, partial(_pool, data, decision, facts.stage == "rm")
    steps, real, shared, floor, passes = 0, 0, 0, 0, []
    for hands, sizes in _steps(data, facts):
        largest, media = max(layout.drawn(data.lengths[hand], sizes).largest for hand in hands), data.media(hands)
        floor, degree = max(floor, largest), decision.degree if decision.shards and not media else 1
        if not decision.moves_samples or (media and media.stays.any()):
            batches = [hand[group] for hand in hands for group in partition.as_drawn(sizes)]
            plans = [_in_place(pool(batch, [len(batch)]), layout, data.media(batch)) for batch in batches]
        else:
            together = degree if media or decision.shards else POOL_SIZE
            pools = [pool(hands[at : at + together].ravel(), sizes * degree) for at in range(0, len(hands), together)]
            plans = plan_step(pools, layout, Limits(budget or floor, largest) if decision.merges else None)
        planned = [each for plan in plans for each in plan.passes]
        steps, real = steps + 1, real + int(data.lengths[hands].sum())
        shared += sum(each.shared for each in planned)
        passes += [each.positions(rows) // degree for each in planned for _ in range(degree)]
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


def _pool(data: Data, decision: Decision, scores: bool, samples: Ints, sizes: list[int]) -> Pool:
    """With `scores` the loss reads one position of each row."""
    lengths, media, ends = data.lengths[samples], data.media(samples), None
    shares = decision.shares and not (media and media.both_ways)
    cuts = lengths.shape[1] == 2 and decision.skips_unlabelled
    trie = data.trie(samples) if shares or cuts else None
    if cuts and trie:  # What a pair has in common is taken for its prompt.
        prompts = trie.common(*np.arange(lengths.size).reshape(-1, 2).T)[:, None]
        ends = lengths.clip(max=2) if scores else np.minimum(lengths - prompts + 1, lengths)
    return Pool(lengths, sizes, trie if shares else None, ends, media.patches if media else None)


def _in_place(batch: Pool, layout: StepLayout, media: Towers | None) -> StepPlan:
    layout = replace(layout, flatten=False) if media and media.stays.any() else layout
    area = layout.rounding.length(int(batch.lengths.max())) * batch.lengths.size
    return plan_step([replace(batch, area=area)], layout)[0]
