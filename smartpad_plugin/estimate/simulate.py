"""Predicts what each layout would compute in one epoch, from the samples' lengths and ids."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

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
from ..planning.strategy import EXACT_LAYOUTS, Feature, Strategy
from ..step.memory import Load
from ..toolkit import length_sorted_order
from .data import Data
from .epoch import Epoch, HostPacks, Sizing, causal_scores, drawn_order, laid_out, ranks_of, step_size, with_logits
from .expect import expected_strategy

_MOST_LOADS = 1000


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


class Layout(NamedTuple):
    outcome: Outcome
    loads: list[Load]
    """Of a random choice of its passes."""


class _Found(NamedTuple):
    epoch: Epoch
    keeps_curve: bool
    skips: bool = False
    """Whether the output layer reads only positions with a label."""


class Layouts:
    """`stock` is the host without smartpad, and `host` is its layout at smartpad's multiple.

    Where the host packs, those two and `packs` have its packs, and the others as many tokens in a step as those.
    """

    def __init__(self, data: Data, facts: RunFacts, strategy: Strategy, plan: Plan) -> None:
        """The lengths may have narrowed `strategy`. The loaders are made before that, and follow the rules alone."""
        settings, self._layout = strategy.settings, strategy.layout
        self._data, self._facts, self._settings = data, facts, settings
        self._strategy = strategy = expected_strategy(facts, settings)
        self._rounding, self._unpacked = _with_buckets(plan, data.lengths, facts, settings), without_packs(data, facts)
        self._dynamic, packed = replace(self._rounding, fixed=None), data.packed
        has_packs = packed and packed.sizes is not None and data.in_packs and strategy.lays_out and not settings.packing
        can_pack = data.lengths.shape[1] == 1 and facts.stage in ("sft", "pt") and facts.max_length
        found: dict[str, Any] = {
            "stock": lambda _: _Found(self._stock, True),
            "host": lambda _: _Found(self._aligned, True, strategy.makes_passes and not strategy.lays_out),
            "packs": has_packs and self._packs,
            "calls": strategy.uses("call") and not strategy.packed and self._calls,
            **{layout: partial(self._exact, layout) for layout in reversed(EXACT_LAYOUTS)},
            "group_by_length": self._by_length,
            "packing": can_pack and self._packing,
        }
        self._makers: dict[str, Callable[[Sizing], _Found]] = {name: make for name, make in found.items() if make}

    @property
    def expected(self) -> str:
        """The one that the config gets. Without the host's packs, a sample stands for a pack."""
        if self._settings.packing:
            return "packing" if "packing" in self._makers else "flatten"
        if self._facts.host_packs and self._data.packed:
            return "packs" if "packs" in self._makers else "host"
        return "calls" if "calls" in self._makers else self._layout

    def all(self, sizing: Sizing) -> list[Layout]:
        """Those that keep the training come first."""
        found = [self.get(name, sizing) for name in self._makers]
        return sorted(found, key=lambda layout: not layout.outcome.same_loss_curve)

    def get(self, name: str, sizing: Sizing) -> Layout:
        data, facts, (epoch, same, skips) = self._data, self._facts, self._makers[name](sizing)
        positions, tokens = int(epoch.positions.sum()), int(data.lengths.sum())
        has_fewer_logits = (skips or facts.tuning.skips_unlabelled) and data.lengths.shape[1] == 1
        logits = epoch.real * data.labelled_share if has_fewer_logits else int(epoch.outputs.sum())
        outcome = Outcome(
            name,
            padding_share=1 - (epoch.real - epoch.shared) / positions,
            samples_per_step=epoch.samples_per_step or epoch.real / tokens * len(data.lengths) / epoch.steps,
            largest_micro_batch=int(epoch.positions.max()),
            cut_tokens=0 if name == "packing" and self._settings.packing_strategy != "bfd" else data.cut_tokens,
            same_loss_curve=same,
            shared_token_share=epoch.shared / epoch.real,
            passes_per_step=len(epoch.positions) / epoch.steps / ranks_of(facts),
            positions_per_step=positions / epoch.steps,
            logits_per_step=logits / epoch.steps,
            scores_per_step=float(epoch.scores.sum()) / epoch.steps,
            tokens_per_step=epoch.real / epoch.steps,
        )
        chosen = np.random.default_rng(0).permutation(len(epoch.positions))[:_MOST_LOADS]
        tables = (table[chosen].tolist() for table in (epoch.positions, epoch.scores, epoch.outputs, epoch.parts))
        loads = (
            Load({}, size, scores, outputs, samples=parts, size=size)
            for size, scores, outputs, parts in zip(*tables, strict=True)
        )
        return Layout(outcome, [with_logits(load, facts, data.labelled_share, skips) for load in loads])

    @cached_property
    def _stock(self) -> Epoch:
        return _as_the_host(self._data, self._facts, Rounding(self._facts.stock_multiple, self._facts.stock_multiple))

    @cached_property
    def _aligned(self) -> Epoch:
        strategy, pads = self._strategy, self._strategy.uses("pad")
        is_frugal = not (strategy.lays_out or self._settings.batching == "host")
        rounding = self._rounding if pads else self._rounding.without_soft_rules()
        aligned = _as_the_host(self._data, self._facts, rounding, is_frugal)
        return self._stock if not pads and aligned.positions.sum() < self._stock.positions.sum() else aligned

    @cached_property
    def _drawn(self) -> Data:
        data, facts = self._data, self._facts
        if self._settings.batching != "group_by_prefix" or data.ids is None:
            return data.in_order(_host_order(data, facts))
        firsts = islice(data.rows(np.arange(len(data.lengths))), 0, None, data.lengths.shape[1])
        return data.in_order(PrefixGroups.of(firsts).order(step_size(len(data.lengths), facts), seed=0))

    def _packs(self, sizing: Sizing) -> _Found:
        packed, samples, strategy = self._data.packed, self._data.in_packs, self._strategy
        assert packed is not None
        assert packed.sizes is not None
        assert samples is not None
        packs = HostPacks(packed.sizes, packed.rows * _rounded(packed.widths, self._rounding, is_frugal=False))
        epoch = laid_out(samples, self._facts, strategy, self._dynamic, sizing, packs)
        return _Found(epoch, True, strategy.uses("skip"))

    def _calls(self, sizing: Sizing) -> _Found:
        """The loss still gets the padded rows."""
        rounding = replace(self._rounding, multiple=self._rounding.kernel_multiple)
        epoch = laid_out(self._drawn, self._facts, self._strategy.allowing("flatten"), rounding, sizing)
        in_rows = self._aligned.outputs.sum() / self._aligned.real * epoch.real
        outputs = (epoch.outputs * in_rows / epoch.outputs.sum()).round().astype(np.int64)
        return _Found(replace(epoch, outputs=outputs), True, self._strategy.uses("skip"))

    def _exact(self, layout: Feature, sizing: Sizing) -> _Found:
        """Also a layout that would not be exact gets its row."""
        settings, is_packed = self._settings, self._data.packed is not None
        forced = settings.model_copy(update={"batching": layout, "packing": False})
        strategy = expected_strategy(self._unpacked, forced).allowing(layout)
        is_declined = layout in expected_strategy(self._unpacked, Settings()).ruled_out
        epoch = laid_out(self._drawn, self._unpacked, strategy, self._dynamic if is_packed else self._rounding, sizing)
        keeps_curve = not (is_declined or is_packed or settings.batching == "group_by_prefix")
        return _Found(epoch, keeps_curve, strategy.uses("skip"))

    def _by_length(self, _: Sizing) -> _Found:
        data, facts = self._data, self._facts
        order = length_sorted_order(data.lengths.max(axis=1), facts.micro_batch * ranks_of(facts), seed=0)
        return _Found(_padded_rows(data, order, self._unpacked, self._dynamic), False)

    def _packing(self, sizing: Sizing) -> _Found:
        settings = self._settings.model_copy(update={"packing": True, "batching": "auto"})
        strategy = expected_strategy(self._unpacked, settings)
        return _Found(_packed(self._data, self._facts, strategy, self._dynamic, sizing), False, strategy.uses("skip"))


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
    positions, steps = rows * widths, -(-len(rows) // (facts.accumulation * ranks_of(facts)))
    scores = positions * widths.astype(float) / 2
    if facts.tuning.skips_masked:
        scores *= causal_scores(lengths) / scores.sum()
    return Epoch(steps, real, positions, scores, positions, np.ones_like(positions))


def _packed(data: Data, facts: RunFacts, strategy: Strategy, rounding: Rounding, sizing: Sizing) -> Epoch:
    """By smartpad's packer. Only whole samples that stay apart can share their starts."""
    method, rows, ranks = strategy.settings.packing_strategy, facts.micro_batch, ranks_of(facts)
    lengths, capacity = (data.lengths if method == "bfd" else data.whole)[:, 0], rounding.length(facts.max_length or 1)
    pieces = lay_out(lengths, capacity, method).evened(rows * ranks if ranks > 1 else 1, fill=False)
    order, starts = np.random.default_rng(0).permutation(len(pieces)), np.arange(0, len(pieces), rows)
    counts, padded_sizes = np.diff(pieces.offsets)[order], np.diff(starts, append=len(order)) * capacity
    held = ranges(pieces.offsets[order], counts)
    if not strategy.lays_out:
        widths = np.full_like(padded_sizes, capacity)
        return _epoch(padded_sizes // capacity, widths, int(pieces.tokens.sum()), pieces.tokens, facts)
    if strategy.isolates and method == "bfd":
        samples = data.in_order(pieces.sample[held])
    else:
        own = (pieces.stop - pieces.start)[held] if strategy.isolates else pieces.tokens[order]
        samples, counts = Data(own[:, None], data.whole, 0), counts if strategy.isolates else np.ones_like(order)
    return laid_out(
        samples, facts, strategy, rounding, sizing, HostPacks(np.add.reduceat(counts, starts), padded_sizes)
    )
