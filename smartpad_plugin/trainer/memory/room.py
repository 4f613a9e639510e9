"""How much memory a pass may take."""

from dataclasses import dataclass
from math import inf

# Of a GPU's memory, this much is taken to be usable at all. The rest goes to fragmentation.
_USABLE = 0.95
# Going beyond what the host would do may take this share of what is free between steps.
SHARE_IF_REDONE = 0.85
SHARE_IF_FATAL = 0.7
# Ranks that share weights or a sequence go at most this far beyond a peak that they have survived.
_BEYOND_SURVIVED = 1.25
_AFTER_FAILURE = 0.7
STEPS_TO_FORGET = 100


@dataclass
class Room:
    """All in bytes that the process holds on its device."""

    limit: float = inf
    """The user's."""
    capacity: float = inf
    """The GPU's, at the start of the step."""
    resting: int = 0
    """What is held at the start of the step."""
    survived: int = 0
    ceiling: float = inf
    """After running out. It lapses, since the cause may have been another program."""
    lapses: int = 0

    @property
    def hard_limit(self) -> float:
        """What a pass must fit, by splitting it or by recomputing more than the host would."""
        return min(self.limit, _USABLE * self.capacity, self.ceiling)

    def growth_limit(self, can_redo: bool, together: bool) -> float:
        """What a pass may take to be larger than the host's, or to recompute less. Nothing, if no limit is known."""
        if self.limit == self.capacity == inf:
            return 0
        share = SHARE_IF_REDONE if can_redo else SHARE_IF_FATAL
        trusted = _BEYOND_SURVIVED * self.survived if together else inf
        return min(self.hard_limit, self.resting + share * (self.capacity - self.resting), trusted)

    def begin(self, step: int, resting: int, capacity: float) -> None:
        self.resting, self.capacity = resting, capacity
        self.ceiling = inf if step >= self.lapses else self.ceiling

    def ran_out(self, step: int, predicted: float) -> None:
        self.ceiling = min(self.ceiling, self.resting + _AFTER_FAILURE * (predicted - self.resting))
        self.lapses = step + STEPS_TO_FORGET
