"""How many positions a pass should hold under `tokens_per_pass: auto`, if memory allows."""

from dataclasses import dataclass, replace

# Time per token has stopped falling long before this, on any GPU.
MOST_POSITIONS = 16_384
# A pass of a 7B model is thought to take 150 ms or more however small it is. So up to this size, more positions gain
# more than keeping more layers.
FILLS_A_GPU = 3072

_COMPARABLE_GROWTH = 1.5
_GAIN = 0.97
_STRIKES = 2


@dataclass(frozen=True)
class Speed:
    positions: float
    """Of the average pass."""
    seconds_per_token: float
    largest: int


@dataclass(frozen=True)
class Budget:
    floor: int = 0
    """The largest micro-batch that the host has drawn so far."""
    target: int = 0
    """The size to try."""
    strikes: int = 0
    """How many steps in a row were no faster for their larger passes."""
    best: Speed | None = None

    def saved(self) -> dict[str, int]:
        """Measurements are left out, because a run may resume on another GPU."""
        return {"floor": self.floor, "target": self.target, "strikes": self.strikes}


def can_grow(budget: Budget, passes: int) -> bool:
    return passes > 1 and budget.strikes < _STRIKES


def after_step(budget: Budget, passes: int, speed: Speed) -> Budget:
    """The target doubles while that is faster. Time also shows it where larger passes keep fewer layers."""
    if not can_grow(budget, passes):
        return budget
    best = budget.best
    if best is None or speed.positions >= _COMPARABLE_GROWTH * best.positions:
        if best and speed.seconds_per_token > _GAIN * best.seconds_per_token:
            slower = budget.strikes + 1 == _STRIKES and speed.seconds_per_token > best.seconds_per_token
            return replace(budget, strikes=budget.strikes + 1, target=best.largest if slower else budget.target)
        budget = replace(budget, best=speed, strikes=0)
    doubled = min(2 * speed.largest, MOST_POSITIONS)
    return budget if budget.strikes else replace(budget, target=max(budget.target, doubled))
