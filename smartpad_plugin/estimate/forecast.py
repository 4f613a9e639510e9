"""What `smartpad plan --data` finds: the layouts' outcomes, what they save, and what the length limit loses."""

from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from ..config.facts import RunFacts
from ..errors import ConfigError
from ..planning.plan import Plan
from ..planning.rounding import round_up
from ..planning.strategy import Strategy
from ..planning.verdict import Saved
from .arithmetic import work_per_token
from .data import Data
from .expect import expected_strategy
from .memory import memory_forecast
from .simulate import Outcome, histogram, simulate, without_packs

_MOST_LOST = 0.05
_KEPT = 0.99
_SLOWER = 0.95
_ROUND_LIMIT = 64


class Forecast(NamedTuple):
    figures: dict[str, Any]
    """What `--json` has under `data`."""
    saved: Saved


def forecast(data: Data, facts: RunFacts, strategy: Strategy, plan: Plan) -> Forecast:
    if not data.lengths.any():
        raise ConfigError("no sample is left after tokenising. Check the data set's format and the length limit.")
    settings, unpacked = strategy.settings, without_packs(data, facts)
    outcomes = {outcome.layout: outcome for outcome in simulate(data, facts, settings, plan)}
    expected: str = "packing" if settings.packing else strategy.layout
    expected = "calls" if "calls" in outcomes else expected
    if facts.host_packs and not settings.packing:
        expected = "packs" if "packs" in outcomes else "host"
    samples = data.in_packs if data.in_packs and expected == "packs" else data
    stock, ours, longest = outcomes["stock"], outcomes[expected], int(samples.lengths.sum(axis=1).max())
    by_host = float(facts.expected.model.checkpointing != "off")

    def memory(outcome: Outcome) -> dict[str, Any] | None:
        return memory_forecast(
            facts, strategy, outcome, longest if strategy.uses("merge") else outcome.largest_micro_batch
        )

    def recomputed(outcome: Outcome) -> float:
        found = None if outcome is stock or (outcome.layout == "host" and outcome is not ours) else memory(outcome)
        return found["recomputed_share"] if found else by_host

    def speedup(outcome: Outcome, share: float) -> float:
        return work_per_token(facts, stock, by_host) / work_per_token(facts, outcome, share)

    has_no_limit = strategy.uses("keep") and settings.memory_limit == "auto"
    estimate, with_room = speedup(ours, recomputed(ours)), speedup(ours, 0) if has_no_limit else None
    saved = _saved(ours, stock, None if has_no_limit else by_host - recomputed(ours))
    found = {
        "samples": len(data.lengths),
        "real_tokens": int(data.lengths.sum()),
        "labelled_tokens": data.labels,
        "cut_tokens": data.cut_tokens,
        "histogram": [{"from": low, "to": high, "samples": count} for low, high, count in histogram(data.lengths)],
        "expected": None
        if facts.host_packs and expected == "host" and (strategy.lays_out or not data.packed)
        else expected,
        "estimated_speedup": estimate,
        "estimated_speedup_with_room": with_room,
        "saving": _saving(estimate, with_room, ours, stock, strategy),
        "memory": memory(ours),
        "layouts": [
            asdict(outcome) | {"estimated_speedup": speedup(outcome, recomputed(outcome))}
            for outcome in outcomes.values()
        ],
    }
    if data.packed is not None and not settings.packing:
        auto = expected_strategy(unpacked, settings).layout
        found["without_packing"] = {"layout": auto, "gradient_accumulation_steps": unpacked.accumulation}
    return Forecast(found, saved)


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
