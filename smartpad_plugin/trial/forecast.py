"""What `smartpad plan --data` finds: the layouts' outcomes, what they save, and what the length limit loses."""

from dataclasses import asdict
from typing import Any

import numpy as np

from ..config.facts import RunFacts
from ..errors import ConfigError
from ..planning.decision import Decision
from ..planning.plan import Plan
from ..planning.rounding import round_up
from .data import Data
from .expect import expected_decision
from .memory import memory_forecast
from .simulate import Outcome, histogram, simulate, without_packs

_MOST_LOST = 0.05
_KEPT = 0.99
_ROUND_LIMIT = 64


def forecast(data: Data, facts: RunFacts, decision: Decision, plan: Plan) -> dict[str, Any]:
    if not data.lengths.any():
        raise ConfigError("no sample is left after tokenising. Check the data set's format and the length limit.")
    settings, unpacked = decision.settings, without_packs(data, facts)
    outcomes = {each.layout: each for each in simulate(data, facts, settings, plan)}
    expected: str = "packing" if settings.packing else decision.layout
    expected = "calls" if "calls" in outcomes else expected
    if facts.host_packs and not settings.packing:
        expected = "packs" if "packs" in outcomes else "host"
    samples = data.in_packs if data.in_packs and expected == "packs" else data
    ours, longest = outcomes[expected], int(samples.lengths.sum(axis=1).max())
    found = {
        "samples": len(data.lengths),
        "real_tokens": int(data.lengths.sum()),
        "labelled_tokens": data.labels,
        "cut_tokens": data.cut_tokens,
        "histogram": [{"from": low, "to": high, "samples": count} for low, high, count in histogram(data.lengths)],
        "expected": None
        if facts.host_packs and expected == "host" and (decision.lays_out or not data.packed)
        else expected,
        "saving": "" if expected == "host" else _saving(ours, outcomes["stock"]),
        "memory": memory_forecast(facts, decision, ours, longest if decision.merges else ours.largest_micro_batch),
        "layouts": [asdict(each) for each in outcomes.values()],
    }
    if data.packed is None or settings.packing:
        return found
    auto = expected_decision(unpacked, settings).layout
    return found | {"without_packing": {"layout": auto, "gradient_accumulation_steps": unpacked.accumulation}}


def loss_at_limit(data: Data, facts: RunFacts, decision: Decision) -> list[str]:
    """A warning if the host drops or cuts much of the data. Packing that splits samples loses nothing."""
    longest = data.whole.max(axis=1)
    splits = decision.settings.splits_samples or (facts.stage == "pt" and facts.host_packs)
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


def _saving(ours: Outcome, stock: Outcome) -> str:
    change = 1 - 1 / ours.speedup_limit
    return (
        f"On this data a step takes {ours.passes_per_step:.1f} passes in place of {stock.passes_per_step:.1f}, and the "
        f"layers compute {abs(change):.0%} {'fewer' if change > -0.005 else 'more'} positions."
    )
