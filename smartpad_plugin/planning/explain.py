"""The sentences in which a plan explains itself."""

from collections.abc import Iterator

from ..config.model import ModelShape
from ..hooktypes import Constraint
from .rounding import Rounding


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
