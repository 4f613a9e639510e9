"""What a rule asks of the padded length."""

from dataclasses import dataclass
from typing import Literal, get_args

from ..errors import PluginError

Scope = Literal["sequence", "tokens_per_rank", "minimum"]


@dataclass(frozen=True)
class Constraint:
    """One demand on the padded length.

    Args:
        multiple: The number that the rule asks for.
        reason: The rule's name, as the subject of a sentence: "TorchAO FP8".
        applies_to: `sequence` for the whole padded length; `tokens_per_rank` for the part that each rank gets
            under sequence parallelism; `minimum` to ask that the chosen multiple be at least this large.
        hard: Whether the run fails without it. A soft rule only costs speed.
        consequence: What happens when the rule is broken, for the warning.
    """

    multiple: int
    reason: str
    applies_to: Scope = "sequence"
    hard: bool = True
    consequence: str = ""

    def __post_init__(self) -> None:
        if type(self.multiple) is not int or self.multiple < 1:
            problem = f"`multiple` must be a positive integer, not {self.multiple!r}"
        elif self.applies_to not in get_args(Scope):
            problem = f"`applies_to` must be one of {', '.join(get_args(Scope))}, not {self.applies_to!r}"
        elif self.applies_to == "minimum" and self.hard:
            problem = "a `minimum` gives way at the length limit, so it needs `hard=False`"
        else:
            return
        raise PluginError(f"in the constraint {self.reason!r}, {problem}.")

    def on_sequence(self, shards: int) -> int:
        """The multiple that this asks of the whole sequence. The last batch may have a single row."""
        return self.multiple * shards if self.applies_to == "tokens_per_rank" else self.multiple
