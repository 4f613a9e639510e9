"""Token counts."""

from dataclasses import astuple, dataclass

from ..config.facts import RunFacts


@dataclass(frozen=True)
class Counts:
    real_tokens: int = 0
    supervised_tokens: int = 0
    padding_tokens: int = 0
    cut_tokens: int = 0
    shared_tokens: int = 0
    """Those of the real ones that were not computed again."""
    passes: int = 0
    positions: int = 0
    stock_passes: int = 0
    stock_positions: int = 0
    """What the host would have computed without smartpad."""
    recomputed_positions: int = 0
    """Each position counts by the share of the layers that computed it a second time."""
    retries: int = 0
    """How often a step or an evaluation ran out of memory and started again, on any rank."""
    logits: int = 0
    """The positions that the output layer was given."""

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __sub__(self, other: "Counts") -> "Counts":
        return self + Counts(*(-count for count in astuple(other)))

    def logits_in(self, facts: RunFacts) -> int:
        """A loss of the host's may skip the positions without a label by itself."""
        logits = min(self.logits, self.supervised_tokens) if facts.tuning.skips_unlabelled else self.logits
        return logits * facts.makes_logits

    @property
    def recomputed_share(self) -> float:
        return self.recomputed_positions / max(self.positions, 1)

    @property
    def padding_share(self) -> float:
        return self.padding_tokens / max(self.real_tokens - self.shared_tokens + self.padding_tokens, 1)
