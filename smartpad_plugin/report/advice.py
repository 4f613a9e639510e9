"""Says what a run has saved, and names the setting that would cut its padding."""

from collections.abc import Mapping

from ..config.facts import RunFacts
from ..config.settings import Settings
from ..planning.decision import Transform
from ..planning.plan import Plan
from .counts import Counts

_LARGE_MULTIPLE = 64


def padding_advice(plan: Plan, layout: str, facts: RunFacts, settings: Settings) -> str:
    if plan.packing:
        return "Lower the length limit, or the number of packs in a step: there are too few samples to fill them."
    if facts.pad_to_max_length and layout == "host":
        return "Set `pad_to_sequence_len: false`."
    if settings.length_buckets:
        return "Raise `smartpad.length_buckets`."
    if settings.pad_to_multiple_of != "auto" and plan.pad_to_multiple_of > _LARGE_MULTIPLE:
        return "Set `pad_to_multiple_of: auto`."
    if facts.host_layout and layout == "host" and settings.batching != "host":
        return f"Turn {facts.host_layout} off, so that smartpad can lay out the batches."
    if settings.batching in ("host", "regroup"):
        return "Set `smartpad.batching: auto`."
    if layout in ("flatten", "group_by_length"):
        return "The samples are short beside the multiple: set `smartpad.head_alignment: false`, or a larger batch."
    return "`smartpad.batching: group_by_length` would help, but it changes the loss curve."


def savings(counts: Counts, declined: Mapping[Transform, str]) -> str:
    """The last line of a run's log."""
    passes = f"{counts.passes:,} passes in place of the stock host's {counts.stock_passes:,}"
    line = f"this run took {passes}, and {counts.positions:,} positions in place of {counts.stock_positions:,}."
    if counts.recomputed_positions:
        line += f" The backward pass recomputed {counts.recomputed_share:.0%} of the layers' work."
    by_reason = {why: [name for name in declined if declined[name] == why] for why in declined.values()}
    return " ".join([line, *(f"No {', '.join(names)}: {why}." for why, names in by_reason.items())])
