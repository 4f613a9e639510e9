"""What the probe has found, and what is left of it to try after a failure."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ..hooktypes import Loss
from ..models.loss.objective import Objective, Pairs, Tokens
from ..planning.strategy import FLATTENING, Strategy


@dataclass(frozen=True)
class Findings:
    """The decision, and what the probe has learnt about running a pass."""

    strategy: Strategy
    varlen: bool
    """Whether the variable-length kernel may be used."""
    tokens: Tokens = field(default_factory=Tokens)
    """How a next-token loss can be computed."""
    restarts: bool = False
    """Whether the kernels of recurrent layers take the boundaries of a flat row."""

    def objective(self, loss: Loss, sided: bool = False) -> Objective:
        if self.strategy.only_isolates:
            return Tokens()
        reads = loss.reads if self.strategy.uses("skip") else "row"
        return Pairs(reads, sided) if self.strategy.pairs else self.tokens


def narrowed(findings: Findings, reason: str) -> Iterator[Findings]:
    """What is left to try when the findings fail, since the failure does not tell which part is at fault."""
    if findings.restarts:
        findings = replace(findings, restarts=False)
        yield findings
    if findings.strategy.uses("share"):
        findings = replace(findings, strategy=findings.strategy.without(reason, "share"))
        yield findings
    strategy, summed = findings.strategy, findings.tokens.summed
    own_loss = replace(findings, tokens=Tokens(summed=summed), strategy=strategy.without(reason, "skip"))
    if not (summed or strategy.pairs):
        own_loss = replace(own_loss, strategy=own_loss.strategy.without(reason, "regroup"))
    choices = [findings] if findings.tokens.by == "model" and not strategy.uses("skip") else [findings, own_loss]
    in_rows = [replace(each, strategy=each.strategy.without(reason, *FLATTENING)) for each in choices]
    in_place = replace(own_loss, strategy=own_loss.strategy.without(reason, "regroup"))
    flat = strategy.layout == "flatten"
    for each in (*choices[1:], *(in_rows if flat else ()), *([in_place] if flat and strategy.uses("regroup") else ())):
        if each.strategy.lays_out and each.strategy.layout not in each.strategy.ruled_out:
            yield each
