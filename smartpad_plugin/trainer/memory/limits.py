"""How much memory a pass may take. All figures are in bytes that tensors hold on the process's device."""

from dataclasses import dataclass
from math import inf

# Triton, kernels that load late and NCCL need room outside torch's allocator.
OUTSIDE_TORCH = 10**9
STEPS_TO_FORGET = 100

# The allocator reserves this share more than the tensors that a pass keeps. Around those that it makes and frees in
# each layer it leaves wider gaps, up to the second share. Expandable segments make them narrow.
_OVERHEAD, _MOST_GAP = 0.03, 0.3
# One pass with narrow gaps says little of the next.
_GAP_DECAY = 0.8
# The bounds of creep, as a share of what is free between steps.
_LEAST_CREEP, _MOST_CREEP = 0.08, 0.2
# Of the room for growth, where running out would end the run.
_SHARE_IF_FATAL = 0.8
_AFTER_FAILURE = 0.7


@dataclass
class MemoryLimits:
    of_user: float = inf
    capacity: float = inf
    """What the allocator could reserve. Like the next two, at the start of the step."""
    resting: int = 0
    to_come: float = 0
    """An optimizer's state that is yet to be made. A paged one is outside torch, and gets no free blocks of its."""
    seen_gap: float = _MOST_GAP
    """As a share of a checkpointed pass's memory."""
    creep: float = 0
    """What the allocator adds because its free blocks have the wrong sizes. It gives those up before it fails."""
    ceiling: float = inf
    """After running out. It lapses, since the cause may have been another program."""
    lapses: int = 0

    @property
    def hard(self) -> float:
        return min(self.of_user, self._in_tensors(self.capacity), self.ceiling)

    @property
    def gap(self) -> float:
        """It does not count where `memory_limit` leaves room for it."""
        left = self._in_tensors(self.capacity) - self.resting
        return self.seen_gap if (self.of_user - self.resting) * (1 + self.seen_gap) > left else 0

    @property
    def most_reserved(self) -> float:
        """For a pass that takes more than the host's."""
        return self.capacity - OUTSIDE_TORCH - self.to_come

    def growth(self, can_redo: bool) -> float:
        """Nothing, if no limit is known."""
        if self.of_user == self.capacity == inf:
            return 0
        spare = self._in_tensors(self.most_reserved - self.creep) - self.resting
        return min(self.hard, self.resting + spare * (1 if can_redo else _SHARE_IF_FATAL))

    def _in_tensors(self, reserved: float) -> float:
        return self.resting + (reserved - self.resting) / (1 + _OVERHEAD)

    def begin(self, step: int, resting: int, capacity: float, to_come: float) -> None:
        self.resting, self.capacity, self.to_come = resting, capacity, to_come
        self.creep = max(self.creep, _LEAST_CREEP * (capacity - resting)) if capacity < inf else 0
        self.ceiling = inf if step >= self.lapses else self.ceiling

    def note_gap(self, peak: int, checkpointed: float, reserved: int) -> None:
        """After a pass that began without free blocks, and would have added so much if it had been `checkpointed`."""
        gap = (reserved - peak - _OVERHEAD * (peak - self.resting)) / max(min(checkpointed, peak - self.resting), 1)
        self.seen_gap = min(max(gap, _GAP_DECAY * self.seen_gap), _MOST_GAP)

    def note_creep(self, reserved: int) -> None:
        """After a pass that was planned to stay within `most_reserved`."""
        creep = self.creep + max(reserved - self.most_reserved, 0)
        self.creep = min(creep, _MOST_CREEP * (self.capacity - self.resting))

    def ran_out(self, step: int, predicted: float) -> None:
        self.ceiling = min(self.ceiling, self.resting + _AFTER_FAILURE * (predicted - self.resting))
        self.lapses = step + STEPS_TO_FORGET
