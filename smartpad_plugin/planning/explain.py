"""The sentences in which a plan and a strategy explain themselves."""

from collections.abc import Iterator

from ..config.model import ModelShape
from ..hooktypes import Constraint
from .rounding import Rounding
from .strategy import Strategy

GROUPING_WARNINGS = {
    "group_by_length": (
        "`batching: group_by_length` changes which samples share a step, so the loss curve will not be the host's: it "
        "rises and falls with the samples' length. `auto` keeps the curve."
    ),
    "group_by_prefix": (
        "`batching: group_by_prefix` changes which samples share a step, so the loss curve will not be the host's: a "
        "step holds fewer different conversations. `auto` keeps the curve."
    ),
}

_WITHIN_CALLS = "the micro-batches stay the host's, and padding is removed within each call of the model"
_GAINS = {
    "flatten": "each step keeps its samples, laid end to end",
    "regroup": "each step keeps its samples, and similar lengths share a micro-batch",
    "group_by_length": "similar lengths share a micro-batch",
}


def heads(model: ModelShape) -> str:
    if model.heads is None:
        return f"attention heads: unknown, so the multiple falls back to the other rules ({model.source})"
    return f"attention heads: {model.heads}, from {model.source}"


def rule(constraint: Constraint, shards: int) -> str:
    verb = "needs" if constraint.hard else "prefers"
    if constraint.applies_to == "minimum":
        return f"{constraint.reason} {verb} a multiple of {constraint.multiple} or more"
    split = constraint.applies_to == "tokens_per_rank" and shards > 1
    per_rank = f" ({constraint.multiple} tokens on each of {shards} ranks)" if split else ""
    return f"{constraint.reason} {verb} a multiple of {constraint.on_sequence(shards)}{per_rank}"


def automatic(base: int, multiple: int) -> str:
    what = "value" if base == multiple else f"multiple of {base}"
    return f"auto: {multiple} is the smallest {what} that meets every rule"


def manual(value: int, automatic: int) -> str:
    what = "rounding is turned off" if value == 1 else f"{value} is used exactly"
    return f"set by hand: {what} (auto would choose {automatic})"


def broken(constraint: Constraint, value: int, shards: int, instead: int) -> str:
    given = "1 (no rounding)" if value == 1 else value
    usual = "the run will fail on a misaligned batch" if constraint.hard else "the run may be slower"
    problem = f"{rule(constraint, shards)}, so {constraint.consequence or usual}"
    return f"pad_to_multiple_of: {given} breaks a rule: {problem}. Use {instead}, or auto."


def limits(rounding: Rounding) -> Iterator[str]:
    if rounding.fixed:
        yield f"the host is set to pad to its maximum length, which aligns to {rounding.fixed}"
    elif (firm := rounding.kernel_multiple) != rounding.multiple:
        for limit in dict.fromkeys((rounding.max_length, rounding.learned_positions)):
            if limit and limit % rounding.multiple:
                yield f"a batch that would pass the limit of {limit} tokens rounds to {firm} instead"


def explain_strategy(strategy: Strategy) -> list[str]:
    """A line for each setting, with the layout last."""
    sharded = f"Ulysses = {strategy.degree}: the ranks of a group pool their samples, and each computes part of a pass"
    return [
        *([sharded] if strategy.uses("shard") else []),
        f"tokens_per_pass = {_merging(strategy)}",
        f"skip_unlabelled = {_skipping(strategy)}",
        f"share_prefixes = {_sharing(strategy)}",
        f"checkpointing = {_checkpointing(strategy)}",
        *_long_samples(strategy),
        f"fused_ops = {_fusing(strategy)}",
        f"batching = {_batching(strategy)}",
    ]


def explain_probe(allowed: Strategy, left: Strategy, seconds: float) -> str:
    """`left` is what the probe has left of what the rules have `allowed`."""
    before = allowed.declined()
    found = dict.fromkeys(why for feature, why in left.declined().items() if why and not before[feature])
    if not found:
        return f"the probe passed in {seconds:.1f} s: on a few short samples, this keeps the loss"
    return f"the probe took {seconds:.1f} s, and the run does without a part of its gain: {'; '.join(found)}"


def _merging(strategy: Strategy) -> str:
    budget = strategy.settings.tokens_per_pass
    if reason := strategy.why_not("merge"):
        return "null, as set" if budget is None else f"null: {reason}"
    if budget == "auto":
        return "auto: a step runs in the fastest passes that fit"
    return f"{budget}, as set: a step runs in as few passes of that size as hold it"


def _skipping(strategy: Strategy) -> str:
    if reason := strategy.why_not("skip"):
        return "false, as set" if strategy.settings.skip_unlabelled is False else f"false: {reason}"
    return "true: the output layer reads only the positions that have a label"


def _sharing(strategy: Strategy) -> str:
    setting = strategy.settings.share_prefixes
    if reason := strategy.why_not("share"):
        return "false, as set" if setting is False else f"false: {reason}"
    if setting == "auto":
        return "auto: where samples of a step have a long start in common, it is computed once"
    return "true, as set: any start that samples of a pass have in common is computed once"


def _checkpointing(strategy: Strategy) -> str:
    if strategy.uses("keep"):
        return "auto: on a GPU or under `memory_limit`, a pass recomputes only the layers that memory requires"
    if strategy.settings.checkpointing == "host":
        return "host, as set"
    if strategy.uses("recompute"):
        return f"auto, only to fit a pass into memory: {strategy.why_not('keep')}"
    return f"host: {strategy.why_not('measure') or strategy.why_not('keep')}"


def _long_samples(strategy: Strategy) -> Iterator[str]:
    """Unless the line on checkpointing has said why not."""
    for reason in dict.fromkeys(filter(None, (strategy.why_not("tile"), strategy.why_not("offload")))):
        if reason != strategy.why_not("recompute"):
            what = "tiled MLPs or offloading" if reason == strategy.why_not("offload") else "tiled MLPs"
            yield f"a sample that is too long gets no {what}: {reason}"


def _fusing(strategy: Strategy) -> str:
    if reason := strategy.why_not("fuse"):
        return "false, as set" if not strategy.settings.fused_ops else f"off: {reason}"
    return "auto: LoRA under autocast and RMSNorm on a GPU move less memory, where they are the libraries' own"


def _batching(strategy: Strategy) -> str:
    layout, ruled_out = strategy.layout, strategy.ruled_out
    if strategy.uses("call"):
        return f"within each call: {_WITHIN_CALLS}, since {ruled_out['flatten']}"
    if strategy.only_isolates:
        return f"flatten, only to keep the samples of each pack apart: {strategy.why_not('lay_out')}"
    if strategy.settings.layout != "auto":
        return f"{layout}, as set: {_GAINS[layout]}" if layout in _GAINS else f"{layout}, as set"
    if layout == "host" and (strategy.compiled or strategy.packed):
        return f"host: {strategy.why_not('flatten')}"
    if layout == "host":
        reasons = dict.fromkeys([ruled_out["flatten"], ruled_out["regroup"], ruled_out["call"]])
        return f"host: {'; '.join(reasons)}"
    why_not_flat = f" (no flattening: {ruled_out['flatten']})" if layout == "regroup" else ""
    return f"{layout}: {_GAINS[layout]}{why_not_flat}"
