"""What the probe has found, and what is left of it to try after a failure."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..hooktypes import Loss
from ..models.loss.objective import Objective, Pairs, Tokens
from ..planning.decision import Decision


class Ruling(NamedTuple):
    """What the rules allow, the same on every rank."""

    decision: Decision
    key: tuple[Any, ...] = ()
    """Equal wherever the probe would find the same."""


@dataclass(frozen=True)
class Findings:
    """The decision, and what the probe has learnt about running a pass."""

    decision: Decision
    varlen: bool
    """Whether the variable-length kernel may be used."""
    tokens: Tokens = field(default_factory=Tokens)
    """How a next-token loss can be computed."""
    restarts: bool = False
    """Whether the kernels of recurrent layers take the boundaries of a flat row."""

    def objective(self, loss: Loss, sided: bool = False) -> Objective:
        if self.decision.only_isolates:
            return Tokens()
        reads = loss.reads if self.decision.skips_unlabelled else "row"
        return Pairs(reads, sided) if self.decision.pairs else self.tokens


def narrowed(findings: Findings, reason: str) -> Iterator[Findings]:
    """What is left to try when the findings fail, since the failure does not tell which part is at fault."""
    if findings.restarts:
        findings = replace(findings, restarts=False)
        yield findings
    if findings.decision.shares:
        findings = replace(findings, decision=findings.decision.without(reason, "share"))
        yield findings
    decision, summed = findings.decision, findings.tokens.summed
    own_loss = replace(findings, tokens=Tokens(summed=summed), decision=decision.without(reason, "skip"))
    if not (summed or decision.pairs):
        own_loss = replace(own_loss, decision=own_loss.decision.without(reason, "regroup"))
    choices = [findings] if findings.tokens.by == "model" and not decision.skips_unlabelled else [findings, own_loss]
    in_rows = [replace(each, decision=each.decision.without(reason, "flatten")) for each in choices]
    in_place = replace(own_loss, decision=own_loss.decision.without(reason, "regroup"))
    flat = decision.layout == "flatten"
    for each in (*choices[1:], *(in_rows if flat else ()), *([in_place] if flat and decision.moves_samples else ())):
        if each.decision.lays_out and each.decision.layout not in each.decision.declined:
            yield each
