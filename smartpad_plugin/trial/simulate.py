"""Predicts what each layout would compute in one epoch, from the samples' lengths and ids."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..arrays import Ints
from ..config.facts import RunFacts
from ..config.settings import Settings
from ..data.packing.pieces import lay_out
from ..planning.buckets import batch_widths, choose_buckets
from ..planning.decision import Decision, decide_on_config
from ..planning.plan import Plan
from ..planning.rounding import Rounding, round_up
from ..step.layout import StepLayout
from ..toolkit import length_sorted_order
from .data import Data

_MOST_SAMPLES = 100_000


@dataclass(frozen=True)
class Outcome:
    layout: str
    padding_share: float
    samples_per_step: float
    largest_micro_batch: int
    """In positions."""
    cut_tokens: int
    same_loss_curve: bool
    speedup_limit: float = 1.0
    """The stock host's positions for each real token, over this layout's."""
    shared_token_share: float = 0.0
    """Of the real tokens: those that are not computed again."""


def simulate(data: Data, facts: RunFacts, settings: Settings, plan: Plan) -> list[Outcome]:
    """`stock` is the host without smartpad, and `host` is its layout at smartpad's multiple."""
    lengths, rows, world = data.lengths, facts.micro_batch, facts.world_size or 1
    ranks = max(world // facts.sharding.shards, 1) if facts.sharding.in_effect else world
    per_step = min(rows * facts.accumulation * ranks, len(lengths))
    declined = decide_on_config(replace(facts, own_layout=None), Settings()).declined

    def outcome(layout: str, real: int, positions: Ints, same: bool) -> Outcome:
        return Outcome(layout, 1 - real / int(positions.sum()), per_step, int(positions.max()), data.cut_tokens, same)

    real, rounding = int(lengths.sum()), _with_buckets(plan, lengths, facts, settings)
    own = settings.pad_to_multiple_of
    stock = Rounding(facts.host_multiple, facts.host_multiple)
    if facts.pad_to_max_length and facts.max_length:
        stock = replace(stock, fixed=round_up(facts.max_length, 64 if own == "auto" else own))
    drawn, dynamic = _padded_rows(lengths, rows, rounding), replace(rounding, fixed=None)
    grouped = lengths[length_sorted_order(lengths.max(axis=1), rows * ranks, seed=0)]
    outcomes = [
        outcome("stock", real, _padded_rows(lengths, rows, stock), True),
        outcome("host", real, drawn, True),
    ]
    for layout in ("regroup", "flatten"):
        decision = decide_on_config(replace(facts, own_layout=None), settings.model_copy(update={"batching": layout}))
        steps = _steps(len(lengths), rows, facts.accumulation, ranks, int(drawn.argmax()))
        planner = StepLayout(dynamic, layout == "flatten", facts.host_multiple)
        tokens, shared, positions = _arranged(data, steps, planner, decision, scores=facts.stage == "rm")
        found = outcome(layout, tokens - shared, positions, layout not in declined)
        outcomes.append(replace(found, shared_token_share=shared / tokens))
    outcomes.append(outcome("group_by_length", real, _padded_rows(grouped, rows, dynamic), False))
    if lengths.shape[1] == 1 and facts.stage in ("sft", "pt") and facts.max_length:
        outcomes.append(_packed(data, facts, settings, dynamic.length(facts.max_length), dynamic, ranks))
    costs = [(1 - each.shared_token_share) / (1 - each.padding_share) for each in outcomes]
    return [replace(each, speedup_limit=costs[0] / cost) for each, cost in zip(outcomes, costs, strict=True)]


def histogram(lengths: Ints, bins: int = 8) -> list[tuple[int, int, int]]:
    """(shortest, longest, samples) for ranges of equal, round width."""
    widths = lengths.max(axis=1)
    width = 1 << max(-(-int(widths.max()) // bins) - 1, 0).bit_length()
    counts = np.bincount(np.maximum(widths - 1, 0) // width)
    return [(index * width + 1, (index + 1) * width, int(count)) for index, count in enumerate(counts)]


def _with_buckets(plan: Plan, lengths: Ints, facts: RunFacts, settings: Settings) -> Rounding:
    if not settings.length_buckets or plan.rounding.fixed:
        return plan.rounding
    widths = batch_widths(
        lengths.max(axis=1), facts.micro_batch, facts.accumulation if plan.batching == "regroup" else 1
    )
    return replace(
        plan.rounding, buckets=choose_buckets(widths, int(lengths.max()), settings.length_buckets, plan.rounding)
    )


def _padded_rows(lengths: Ints, rows: int, rounding: Rounding) -> Ints:
    """The positions of each micro-batch."""
    starts = np.arange(0, len(lengths), rows)
    longest, which = np.unique(np.maximum.reduceat(lengths.max(axis=1), starts), return_inverse=True)
    widths = np.array([rounding.length(length) for length in longest.tolist()])[which]
    positions: Ints = widths * np.diff(starts, append=len(lengths)) * lengths.shape[1]
    return positions


def _steps(samples: int, rows: int, accumulation: int, ranks: int, largest: int) -> Iterator[list[Ints]]:
    """For each step, which samples one rank's micro-batches hold. A large set gets random steps, and its largest."""
    batches = -(-samples // rows)
    count = -(-batches // (accumulation * ranks)) * ranks
    chosen = np.random.default_rng(0).permutation(count)[: max(_MOST_SAMPLES // (rows * accumulation), 1)]
    for index in sorted({*chosen.tolist(), largest // (accumulation * ranks) * ranks + largest % ranks}):
        first = index // ranks * accumulation * ranks + index % ranks
        own = range(first, min(first + accumulation * ranks, batches), ranks)
        if own:
            yield [np.arange(batch * rows, min((batch + 1) * rows, samples)) for batch in own]


def _arranged(
    data: Data, steps: Iterator[list[Ints]], planner: StepLayout, decision: Decision, scores: bool
) -> tuple[int, int, Ints]:
    """The real and the shared tokens, and the positions of each pass. The budget does not grow, as without a card."""
    real, shared, floor, positions = 0, 0, 0, []
    for batches in steps:
        samples, sizes = np.concatenate(batches), [len(batch) for batch in batches]
        lengths, layout = data.lengths[samples], _for_step(planner, data, samples, decision, scores)
        if decision.merges:
            drawn, setting = layout.drawn(lengths, sizes), decision.settings.tokens_per_pass
            floor = max(floor, drawn.largest)
            shapes = layout.merged(lengths, sizes, setting if isinstance(setting, int) else floor, drawn, list)
        else:
            shapes = layout.as_many_as_drawn(lengths, sizes)
        real, shared = real + int(lengths.sum()), shared + sum(shape.shared for shape in shapes)
        positions += [shape.positions(lengths.shape[1]) for shape in shapes]
    return real, shared, np.array(positions)


def _for_step(planner: StepLayout, data: Data, samples: Ints, decision: Decision, scores: bool) -> StepLayout:
    """With `scores`, the loss reads one position of each row."""
    lengths, layout = data.lengths[samples], replace(planner, full_logits=not decision.skips_unlabelled)
    if not planner.flatten or (trie := data.trie(samples)) is None:
        return layout
    if lengths.shape[1] == 2 and decision.skips_unlabelled:  # What a pair has in common is taken for its prompt.
        prompts = trie.common(*np.arange(lengths.size).reshape(-1, 2).T)[:, None]
        layout = replace(layout, ends=lengths.clip(max=2) if scores else np.minimum(lengths - prompts + 1, lengths))
    insist = decision.settings.share_prefixes is True
    return replace(layout, trie=trie.worthwhile(int(lengths.sum()), insist) if decision.shares else None)


def _packed(data: Data, facts: RunFacts, settings: Settings, capacity: int, rounding: Rounding, ranks: int) -> Outcome:
    strategy, rows = settings.packing_strategy, facts.micro_batch
    lengths = (data.lengths if strategy == "bfd" else data.whole)[:, 0]
    tokens = lay_out(lengths, capacity, strategy).evened(rows * ranks if ranks > 1 else 1).tokens
    starts = np.arange(0, len(tokens), rows)
    sums = np.add.reduceat(np.random.default_rng(0).permutation(tokens), starts)
    caps = np.diff(starts, append=len(tokens)) * capacity
    positions = caps
    if strategy != "wrapped" and not facts.packs_attend:
        positions = np.array([rounding.flat_length(*pair) for pair in zip(sums.tolist(), caps.tolist(), strict=True)])
    per_step = min(rows * facts.accumulation * ranks / len(tokens), 1) * len(lengths)
    cut = data.cut_tokens if strategy == "bfd" else 0
    return Outcome("packing", 1 - int(sums.sum()) / int(positions.sum()), per_step, int(positions.max()), cut, False)
