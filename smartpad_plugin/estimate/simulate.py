"""Predicts what each layout would compute in one epoch, from the samples' lengths and ids."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Ints, ranges
from ..config.facts import RunFacts
from ..config.settings import Settings
from ..data.packing.pieces import lay_out
from ..data.prefix_groups import PrefixGroups
from ..planning.buckets import batch_widths, choose_buckets
from ..planning.plan import Plan
from ..planning.rounding import Rounding
from ..planning.strategy import EXACT_LAYOUTS, Strategy
from ..toolkit import length_sorted_order
from .data import Data
from .epoch import Epoch, HostPacks, causal_scores, drawn_order, laid_out, ranks_of, step_size
from .expect import expected_strategy


@dataclass(frozen=True)
class Outcome:
    layout: str
    padding_share: float
    samples_per_step: float
    largest_micro_batch: int
    """In positions."""
    cut_tokens: int
    same_loss_curve: bool
    shared_token_share: float
    """Of the real tokens: those that are not computed again."""
    passes_per_step: float
    """On each rank."""
    positions_per_step: float
    """At the input of the layers, over all ranks."""
    logits_per_step: float
    """The positions that the output layer reads."""
    scores_per_step: float
    """As in `Epoch`."""
    tokens_per_step: float
    """The real ones, shared or not."""


def simulate(data: Data, facts: RunFacts, settings: Settings, plan: Plan) -> list[Outcome]:
    """`stock` is the host without smartpad, and `host` is its layout at smartpad's multiple.

    Where the host packs, those two and `packs` have its packs, and the others as many tokens in a step as those.
    """
    rounding, unpacked = _with_buckets(plan, data.lengths, facts, settings), without_packs(data, facts)
    dynamic, tokens = replace(rounding, fixed=None), int(data.lengths.sum())
    stock = _as_the_host(data, facts, Rounding(facts.stock_multiple, facts.stock_multiple))

    def outcome(layout: str, epoch: Epoch, same: bool, skips: bool = False) -> Outcome:
        positions, computed = int(epoch.passes.sum()), epoch.real - epoch.shared
        skips = (skips or facts.tuning.skips_unlabelled) and data.lengths.shape[1] == 1  # Pairs lose their prompts.
        labels = epoch.real * (tokens if data.labels is None else data.labels) / tokens
        return Outcome(
            layout,
            padding_share=1 - computed / positions,
            samples_per_step=epoch.samples_per_step or epoch.real / tokens * len(data.lengths) / epoch.steps,
            largest_micro_batch=int(epoch.passes.max()),
            cut_tokens=0 if layout == "packing" and settings.packing_strategy != "bfd" else data.cut_tokens,
            same_loss_curve=same,
            shared_token_share=epoch.shared / epoch.real,
            passes_per_step=len(epoch.passes) / epoch.steps / ranks_of(facts),
            positions_per_step=positions / epoch.steps,
            logits_per_step=(labels if skips else epoch.outputs) / epoch.steps,
            scores_per_step=epoch.scores / epoch.steps,
            tokens_per_step=epoch.real / epoch.steps,
        )

    strategy = expected_strategy(facts, settings)
    aligning = rounding if strategy.uses("pad") else rounding.without_soft_rules()
    aligned = _as_the_host(data, facts, aligning, is_frugal=not (strategy.lays_out or settings.batching == "host"))
    aligned = stock if not strategy.uses("pad") and aligned.passes.sum() < stock.passes.sum() else aligned
    outcomes = [
        outcome("stock", stock, True),
        outcome("host", aligned, True, strategy.makes_passes and not strategy.lays_out),
    ]
    if data.packed and data.packed.sizes is not None and data.in_packs and strategy.lays_out and not settings.packing:
        packs = HostPacks(data.packed.sizes, data.packed.rows * _rounded(data.packed.widths, rounding, is_frugal=False))
        outcomes.append(
            outcome("packs", laid_out(data.in_packs, facts, strategy, dynamic, packs), True, strategy.uses("skip"))
        )
    by_prefix = _order_by_prefix(data, facts) if settings.batching == "group_by_prefix" else None
    drawn = _reordered(data, _host_order(data, facts) if by_prefix is None else by_prefix)
    if strategy.uses("call") and not strategy.packed:
        in_place = replace(
            strategy, ruled_out={name: why for name, why in strategy.ruled_out.items() if name != "flatten"}
        )
        epoch = laid_out(drawn, facts, in_place, replace(rounding, multiple=rounding.kernel_multiple))
        outcomes.append(outcome("calls", replace(epoch, outputs=aligned.outputs), True, strategy.uses("skip")))
    declined = expected_strategy(unpacked, Settings()).ruled_out
    for layout in reversed(EXACT_LAYOUTS):
        strategy = _forced(unpacked, settings.model_copy(update={"batching": layout, "packing": False}))
        same = layout not in declined and data.packed is None and by_prefix is None
        outcomes.append(
            outcome(
                layout,
                laid_out(drawn, unpacked, strategy, dynamic if data.packed else rounding),
                same,
                strategy.uses("skip"),
            )
        )
    order = length_sorted_order(data.lengths.max(axis=1), facts.micro_batch * ranks_of(facts), seed=0)
    outcomes.append(outcome("group_by_length", _padded_rows(data, order, unpacked, dynamic), False))
    if data.lengths.shape[1] == 1 and facts.stage in ("sft", "pt") and facts.max_length:
        strategy = expected_strategy(unpacked, settings.model_copy(update={"packing": True, "batching": "auto"}))
        outcomes.append(
            outcome("packing", _packed(data, facts, strategy, dynamic, facts.max_length), False, strategy.uses("skip"))
        )
    return outcomes


def without_packs(data: Data, facts: RunFacts) -> RunFacts:
    """The run with the host's own layout off. In place of its packs, it accumulates as many tokens for a step."""
    facts = replace(facts, host_layout=None)
    if data.packed is None:
        return facts
    per_batch = facts.micro_batch * data.lengths.sum() / len(data.lengths)
    return replace(facts, accumulation=max(round(facts.accumulation * data.packed.tokens.mean() / per_batch), 1))


def histogram(lengths: Ints, bins: int = 8) -> list[tuple[int, int, int]]:
    """(shortest, longest, samples) for ranges of equal, round width."""
    widths = lengths.max(axis=1)
    width = 1 << max(-(-int(widths.max()) // bins) - 1, 0).bit_length()
    counts = np.bincount(np.maximum(widths - 1, 0) // width)
    return [(index * width + 1, (index + 1) * width, int(count)) for index, count in enumerate(counts)]


def _forced(facts: RunFacts, settings: Settings) -> Strategy:
    """Also a layout that would not be exact gets its row."""
    strategy = expected_strategy(facts, settings)
    declined = {name: why for name, why in strategy.ruled_out.items() if name != settings.batching}
    return replace(strategy, ruled_out=declined)


def _with_buckets(plan: Plan, lengths: Ints, facts: RunFacts, settings: Settings) -> Rounding:
    if not settings.length_buckets or plan.rounding.fixed:
        return plan.rounding
    sorted_batches = facts.accumulation if plan.batching == "regroup" else 1
    widths = batch_widths(lengths.max(axis=1), facts.micro_batch, sorted_batches)
    buckets = choose_buckets(widths, int(lengths.max()), settings.length_buckets, plan.rounding)
    return replace(plan.rounding, buckets=buckets)


def _as_the_host(data: Data, facts: RunFacts, rounding: Rounding, is_frugal: bool = True) -> Epoch:
    if (packed := data.packed) is not None:
        widths, samples = _rounded(packed.widths, rounding, is_frugal=is_frugal), (data.in_packs or data).lengths
        return _epoch(packed.rows, widths, int(packed.tokens.sum()), samples, facts)
    return _padded_rows(data, _host_order(data, facts), facts, rounding, is_frugal)


def _host_order(data: Data, facts: RunFacts) -> Ints:
    if "group_by_length" in (facts.own_order or ""):
        return length_sorted_order(data.lengths.max(axis=1), facts.micro_batch * facts.accumulation, seed=0)
    return np.arange(len(data.lengths))


def _order_by_prefix(data: Data, facts: RunFacts) -> Ints | None:
    if data.ids is None or data.starts is None:
        return None
    bounds = zip(data.starts[:, 0].tolist(), data.lengths[:, 0].tolist(), strict=True)
    groups = PrefixGroups.of(data.ids[start : start + length] for start, length in bounds)
    return groups.order(step_size(len(data.lengths), facts), seed=0)


def _reordered(data: Data, order: Ints) -> Data:
    starts = None if data.starts is None else data.starts[order]
    return replace(data, lengths=data.lengths[order], starts=starts, towers=data.towers and data.towers.of(order))


def _padded_rows(data: Data, order: Ints, facts: RunFacts, rounding: Rounding, is_frugal: bool = True) -> Epoch:
    order = order[drawn_order(len(order), facts)]
    lengths, starts = data.lengths[order], np.arange(0, len(order), facts.micro_batch)
    widths = np.maximum.reduceat(lengths.max(axis=1), starts)
    if towers := data.towers:
        blanks = towers.blanks[np.maximum.reduceat(towers.contents[order], starts).clip(max=1)]
        widths = np.maximum(widths, lengths[starts, 0] + blanks)
    rows = np.diff(starts, append=len(lengths)) * lengths.shape[1]
    widths = _rounded(widths, rounding, np.minimum.reduceat(lengths.min(axis=1), starts) == widths, is_frugal)
    epoch = _epoch(rows, widths, int(lengths.sum()), lengths, facts)
    return replace(epoch, samples_per_step=step_size(len(lengths), facts))


def _rounded(widths: Ints, rounding: Rounding, is_full: ArrayLike = False, is_frugal: bool = True) -> Ints:
    batches, which = np.unique(np.broadcast_arrays(widths, is_full), axis=1, return_inverse=True)
    return np.array([rounding.batch_length(width, full, is_frugal) for width, full in batches.T.tolist()]).take(
        which.ravel()
    )


def _epoch(rows: Ints, widths: Ints, real: int, lengths: Ints, facts: RunFacts) -> Epoch:
    """With one pass for each micro-batch."""
    passes, steps = rows * widths, -(-len(rows) // (facts.accumulation * ranks_of(facts)))
    scores = causal_scores(lengths) if facts.tuning.skips_masked else float(passes @ widths.astype(float)) / 2
    return Epoch(steps, passes, real, scores, int(passes.sum()))


def _packed(data: Data, facts: RunFacts, strategy: Strategy, rounding: Rounding, limit: int) -> Epoch:
    """By smartpad's packer. Only whole samples that stay apart can share their starts."""
    method, rows, ranks = strategy.settings.packing_strategy, facts.micro_batch, ranks_of(facts)
    lengths, capacity = (data.lengths if method == "bfd" else data.whole)[:, 0], rounding.length(limit)
    pieces = lay_out(lengths, capacity, method).evened(rows * ranks if ranks > 1 else 1, fill=False)
    order, starts = np.random.default_rng(0).permutation(len(pieces)), np.arange(0, len(pieces), rows)
    counts, padded_sizes = np.diff(pieces.offsets)[order], np.diff(starts, append=len(order)) * capacity
    held = ranges(pieces.offsets[order], counts)
    if not strategy.lays_out:
        widths = np.full_like(padded_sizes, capacity)
        return _epoch(padded_sizes // capacity, widths, int(pieces.tokens.sum()), pieces.tokens, facts)
    if strategy.isolates and method == "bfd":
        samples = _reordered(data, pieces.sample[held])
    else:
        own = (pieces.stop - pieces.start)[held] if strategy.isolates else pieces.tokens[order]
        samples, counts = Data(own[:, None], data.whole, 0), counts if strategy.isolates else np.ones_like(order)
    return laid_out(samples, facts, strategy, rounding, HostPacks(np.add.reduceat(counts, starts), padded_sizes))
