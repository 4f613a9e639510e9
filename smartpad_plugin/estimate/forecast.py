"""What `smartpad plan --data` finds: the layouts' outcomes, what they save, and what the length limit loses."""

from dataclasses import asdict
from math import ceil, inf
from typing import Any, NamedTuple

import numpy as np

from ..config.facts import RunFacts
from ..data.prefix_groups import repeated_tokens
from ..planning.rounding import round_up
from ..planning.strategy import Strategy
from ..planning.verdict import Saved
from .data import Data
from .epoch import MOST_SAMPLES, ranks_of, step_size
from .expect import expected_strategy
from .fit import Fit
from .gains import Gains
from .memory import Room
from .simulate import Outcome, histogram, without_packs

_MOST_LOST = 0.05
_KEPT = 0.99
_SLOWER = 0.95
_ROUND_LIMIT = 64
# With fewer repeats than this share of the tokens between the steps, grouping has nothing to gain.
_FEW_REPEATS = 0.02


class Forecast(NamedTuple):
    figures: dict[str, Any]
    """What `--json` has under `data`."""
    saved: Saved


def forecast(gains: Gains, gpu: int) -> Forecast:
    """`gpu` has the bytes of the one for which the gain of `group_by_prefix` is given."""
    data, facts, strategy, expected = gains.data, gains.facts, gains.strategy, gains.layouts.expected
    settings, unpacked, fit = strategy.settings, without_packs(data, facts), Fit.of(gains)
    room = None if settings.memory_limit == "auto" else Room(limit=settings.memory_limit)
    found = {gain.layout.outcome.layout: gain for gain in gains.all(room)}
    stock, ours, recomputed = gains.stock.outcome, found[expected].layout.outcome, found[expected].recomputed
    has_no_limit = strategy.uses("keep") and room is None
    estimate = found[expected].in_multiplications
    with_room = gains.expected(Room()).in_multiplications if has_no_limit else None
    by_host = float(facts.expected.model.checkpointing != "off")
    misses_packs = facts.host_packs and not settings.packing and (strategy.lays_out or not data.packed)
    figures = {
        "samples": len(data.lengths),
        "steps": _steps(gains, ours),
        "real_tokens": int(data.lengths.sum()),
        "labelled_tokens": data.labels,
        "cut_tokens": data.cut_tokens,
        "histogram": [{"from": low, "to": high, "samples": count} for low, high, count in histogram(data.lengths)],
        "expected": None if misses_packs and expected != "packs" else expected,
        "estimated_speedup": estimate,
        "estimated_speedup_with_room": with_room,
        "saving": _saving(estimate, with_room, ours, stock, strategy),
        "memory": _memory(fit, room, recomputed) if fit and strategy.uses("measure") else None,
        "repeats": _repeats(gains, Room(gpu, room.limit if room else inf)),
        "layouts": [
            asdict(gain.layout.outcome) | {"estimated_speedup": gain.in_multiplications} for gain in found.values()
        ],
    }
    if data.packed is not None and not settings.packing:
        auto = expected_strategy(unpacked, settings).layout
        figures["without_packing"] = {"layout": auto, "gradient_accumulation_steps": unpacked.accumulation}
    return Forecast(figures, _saved(ours, stock, None if has_no_limit else by_host - recomputed))


def _steps(gains: Gains, ours: Outcome) -> int:
    """Of an epoch."""
    data, facts = gains.data, gains.facts
    if data.packed and not gains.strategy.settings.packing:
        return ceil(len(data.packed.rows) / facts.accumulation / ranks_of(facts))
    return ceil(round(len(data.lengths) / ours.samples_per_step, 6))


def _memory(fit: Fit, room: Room | None, recomputed: float) -> dict[str, Any]:
    needed, fits = fit.needed(), fit.fits_limit() if room else None
    summary = f"The longest sample needs at least {needed / 1e9:.3g} GB, weights and optimizer included."
    if fits:
        summary += f" That fits `memory_limit`, and about {recomputed:.0%} of the layers' work is recomputed."
    return {
        "limit": room.limit if room else None,
        "longest_bytes": needed,
        "longest_fits": fits,
        "recomputed_share": recomputed,
        "summary": summary,
    }


def _repeats(gains: Gains, room: Room) -> dict[str, Any] | None:
    """As shares of the tokens. The steps are those of a plain shuffle, without the host's packing."""
    data, facts = gains.data, gains.facts
    if data.ids is None:
        return None
    samples, size = np.arange(len(data.lengths)), step_size(len(data.lengths), without_packs(data, facts))
    steps = np.split(samples[:MOST_SAMPLES], range(size, min(len(samples), MOST_SAMPLES), size))
    within = sum(repeated_tokens(data.rows(step)) for step in steps) / int(data.lengths[:MOST_SAMPLES].sum())
    over = max(repeated_tokens(data.rows(samples)) / int(data.lengths.sum()), within)
    found: dict[str, Any] = {"within_steps": within, "over_the_set": over, "group_by_prefix": None}
    is_taken = facts.host_layout or facts.own_order or facts.fixed_order or gains.strategy.settings.other_samples
    if gains.strategy.uses("share") and not is_taken and over - within > _FEW_REPEATS:
        grouped, shuffled = gains.with_settings(batching="group_by_prefix").expected(room), gains.expected(room)
        found["group_by_prefix"] = {
            "shared_token_share": grouped.layout.outcome.shared_token_share,
            "estimated_speedup": grouped.in_multiplications / shuffled.in_multiplications,
        }
    return found


def loss_at_limit(data: Data, facts: RunFacts, strategy: Strategy) -> list[str]:
    """A warning if the host drops or cuts much of the data. Packing that splits samples loses nothing."""
    longest = data.whole.max(axis=1)
    splits = strategy.settings.splits_samples or (facts.stage == "pt" and facts.host_packs)
    if splits or data.whole_labels is None or data.labels is None or not (longest > (facts.max_length or np.inf)).any():
        return []
    samples, labels = 1 - len(data.lengths) / len(longest), 1 - data.labels / max(int(data.whole_labels.sum()), 1)
    if max(samples, labels) <= _MOST_LOST:
        return []
    order = np.argsort(longest)
    held = data.whole_labels[order].cumsum()
    enough = max(int(held.searchsorted(_KEPT * held[-1])), int(np.ceil(_KEPT * len(order))) - 1)
    dropped = f"{len(longest) - len(data.lengths):,} of {len(longest):,} samples are dropped, and " * (samples > 0)
    key, limit = facts.length_key, round_up(int(longest[order[enough]]), _ROUND_LIMIT)
    lost = f"{dropped}{labels:.0%} of the labels are lost at the length limit of {facts.max_length:,}"
    return [f"{lost}. Set {key} to {limit} to keep 99%."]


def _saved(ours: Outcome, stock: Outcome, layers: float | None) -> Saved:
    def for_a_token(name: str) -> float:
        return float(getattr(ours, name) / ours.tokens_per_step / getattr(stock, name) * stock.tokens_per_step)

    padding = stock.padding_share - ours.padding_share * for_a_token("positions_per_step")
    logits = 1 - for_a_token("logits_per_step") / min(for_a_token("positions_per_step") + ours.shared_token_share, 1)
    return Saved(padding, ours.shared_token_share, 1 - for_a_token("passes_per_step"), logits, layers)


def _saving(estimate: float, with_room: float | None, ours: Outcome, stock: Outcome, strategy: Strategy) -> str:
    said = f"By the arithmetic, it trains {estimate:.2f}× as fast on this data"
    said += f", and {with_room:.2f}× on a GPU with room to recompute nothing." if with_room else "."
    if estimate < _SLOWER:
        pads_more = ours.padding_share > stock.padding_share + 1 - _SLOWER
        said += (
            f" It is slower, because {'its settings pad more' if pads_more else '`memory_limit` makes it recompute'}."
        )
    passes = [f"{outcome.passes_per_step:.1f}" for outcome in (ours, stock)]
    if strategy.uses("merge") and ours.passes_per_step < stock.passes_per_step and passes[0] != passes[1]:
        said += " A step also takes {} passes in place of {}. What that gains on a GPU comes on top.".format(*passes)
    return said
