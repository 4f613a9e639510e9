"""Says what a run has saved, and names the setting that would cut its padding."""

from dataclasses import replace

from ..config.facts import RunFacts
from ..config.settings import Settings
from ..planning.plan import Plan
from ..planning.verdict import CHANGES_THE_CURVE
from ..step.work import Computed, multiplications
from .counts import Counts

_LARGE_MULTIPLE = 64
_NO_SPARE_MEMORY = "Neither a GPU nor `smartpad.memory_limit` showed spare memory in which to recompute less."


def padding_advice(plan: Plan, layout: str, facts: RunFacts, settings: Settings) -> str:
    if plan.packing:
        return f"Too few samples fill the packs. Smaller or fewer packs in a step would help, {CHANGES_THE_CURVE}."
    if facts.pad_to_max_length and layout == "host":
        return "Set `pad_to_sequence_len: false`."
    if settings.length_buckets:
        return "Raise `smartpad.length_buckets`."
    if settings.pad_to_multiple_of != "auto" and plan.pad_to_multiple_of > _LARGE_MULTIPLE:
        return "Set `pad_to_multiple_of: auto`."
    if facts.host_layout and layout == "host" and settings.batching != "host":
        return f"Without {facts.host_layout} smartpad could remove it, but that may change the loss curve."
    if settings.batching in ("host", "regroup"):
        return "Set `smartpad.batching: auto`."
    if layout in ("flatten", "group_by_length"):
        return "The samples are short beside the multiple: set `smartpad.head_alignment: false`."
    return f"`smartpad.batching: group_by_length` would help, {CHANGES_THE_CURVE}."


def savings(counts: Counts, facts: RunFacts, recomputed_by_stock: float, lacks_limit: bool) -> str:
    """The last line of a run's log. With `lacks_limit`, only a limit would have let layers keep their activations."""
    stock_logits = replace(counts, logits=counts.stock_positions).logits_in(facts)
    stock = Computed(counts.stock_positions, recomputed_by_stock, stock_logits)
    ours = Computed(counts.positions, counts.recomputed_share, counts.logits_in(facts))
    share = multiplications(facts, ours) / max(multiplications(facts, stock), 1)
    parts = {
        "{} positions": (f"{ours.positions:,}", f"{stock.positions:,}"),
        "logits at {}": (f"{ours.logits:,}", f"{stock.logits:,}"),
        "{} of the layers recomputed": (f"{ours.recomputed:.0%}", f"{stock.recomputed:.0%}"),
        "{} passes": (f"{counts.passes:,}", f"{counts.stock_passes:,}"),
    }
    changed = [f"{part.format(own)} in place of {theirs}" for part, (own, theirs) in parts.items() if own != theirs]
    changed += [f"{counts.shared_tokens:,} tokens shared"] * bool(counts.shared_tokens)
    line = f"this run did {share:.0%} of the stock host's work{': ' * bool(changed)}{'; '.join(changed)}."
    return f"{line} {_NO_SPARE_MEMORY}" if lacks_limit else line
