"""Says what a run has saved, and names the setting that would cut its padding."""

from ..config.facts import RunFacts
from ..config.settings import Settings
from ..planning.plan import Plan
from ..planning.strategy import Feature, Strategy
from ..planning.verdict import CHANGES_THE_CURVE, Saved, idle
from .counts import Counts

_LARGE_MULTIPLE = 64
_WITHOUT: dict[Feature, str] = {
    "flatten": "join samples into one row",
    "regroup": "move samples between micro-batches",
    "merge": "merge micro-batches",
    "skip": "leave out logits",
    "share": "share common starts",
    "shard": "split sequences over ranks",
}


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


def savings(counts: Counts, strategy: Strategy, facts: RunFacts) -> str:
    """The last line of a run's log."""
    passes = f"{counts.passes:,} passes in place of the stock host's {counts.stock_passes:,}"
    line = f"this run took {passes}, and {counts.positions:,} positions in place of {counts.stock_positions:,}."
    if counts.recomputed_positions:
        line += f" The backward pass recomputed {counts.recomputed_share:.0%} of the layers' work."
    if reasons := idle(strategy, facts, _saved(counts)):
        line += f" What saved nothing: {'; '.join(reasons)}."
    declined = strategy.declined()
    for why in filter(None, dict.fromkeys(declined.values())):
        *first, last = (_WITHOUT[name] for name in declined if declined[name] == why)
        what = f"{', '.join(first)} or {last}" if first else last
        line += f" smartpad did not {'change the batches' if set(declined.values()) == {why} else what}, because {why}."
    return line


def _saved(counts: Counts) -> Saved:
    tokens, stock = max(counts.real_tokens, 1), max(counts.stock_positions, 1)
    return Saved(
        padding=1 - (counts.positions + counts.shared_tokens) / stock,
        prompts=counts.shared_tokens / tokens,
        passes=1 - counts.passes / counts.stock_passes,
        logits=1 - counts.supervised_tokens / max(stock, tokens),
        layers=1 - counts.recomputed_share,
    )
