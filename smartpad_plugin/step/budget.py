"""How many positions a pass may hold under `tokens_per_pass: auto`. Pure functions over what has been measured.

The budget must never cost a run that the host would have finished. So it starts at the host's largest micro-batch,
and goes beyond that only into memory that was measured to be free.
"""

from dataclasses import dataclass, replace

# Time per token has stopped falling long before this, on any card.
MOST_POSITIONS = 16_384
# The share of free memory that a pass may take. The rest is for fragmentation, and for the estimate's error.
SHARE_IF_REDONE = 0.7
SHARE_IF_FATAL = 0.5

_COMPARABLE_GROWTH = 1.5
_GAIN = 0.97
_STRIKES = 2


@dataclass(frozen=True)
class Cost:
    """An upper bound on the memory that a pass takes."""

    bytes_per_position: float
    sample_length: float | None = None
    """The samples' length when this was measured, if attention's memory may grow with the square of that."""

    def at(self, longest: float) -> float:
        return self.bytes_per_position * max(longest / (self.sample_length or longest), 1)


@dataclass(frozen=True)
class Speed:
    positions: float
    """Of the average pass."""
    seconds_per_token: float
    largest: int


@dataclass(frozen=True)
class Reading:
    """One step on a card."""

    passes: int
    speed: Speed
    cost: Cost
    new_peak: bool
    """Otherwise the card's peak is an older one, such as an evaluation's, and `cost` may be far too high."""
    gradient_bytes: int


@dataclass(frozen=True)
class Budget:
    floor: int = 0
    """The largest micro-batch that the host has drawn so far."""
    target: int = 0
    """The size to try, if memory allows."""
    ceiling: int | None = None
    """Set once a pass has run out of memory."""
    strikes: int = 0
    """How many steps in a row were no faster for their larger passes."""
    best: Speed | None = None
    cost: Cost | None = None
    gradient_bytes: int = 0

    def saved(self) -> dict[str, int | None]:
        """Measurements are left out, because a run may resume on another card."""
        return {"floor": self.floor, "target": self.target, "ceiling": self.ceiling, "strikes": self.strikes}


def after_drawing(budget: Budget, largest: int) -> Budget:
    return replace(budget, floor=max(budget.floor, largest))


def allowance(budget: Budget, largest: int, longest: int, free_bytes: int | None, can_redo: bool) -> int:
    """The budget for a step whose largest micro-batch has `largest` positions, and longest sample `longest` tokens.

    `free_bytes` is read just before the step, so the optimizer's state is already missing from it. It is None without
    a card. `can_redo` says whether the run survives a pass that runs out of memory.
    """
    size = budget.floor
    if free_bytes is not None:
        share = SHARE_IF_REDONE if can_redo else SHARE_IF_FATAL
        fits = int(share * (free_bytes - budget.gradient_bytes) / budget.cost.at(longest)) if budget.cost else 0
        # The floor may have been drawn before the optimizer had a state, or on another card.
        size = min(max(size, budget.target), max(fits, size if can_redo else 0))
    return max(min(size, budget.ceiling or size), largest)


def after_step(budget: Budget, reading: Reading) -> Budget:
    cost, length = reading.cost, reading.cost.sample_length or 1
    if budget.cost and not reading.new_peak and budget.cost.at(length) < cost.at(length):
        cost = budget.cost
    budget = replace(budget, cost=cost, gradient_bytes=max(budget.gradient_bytes, reading.gradient_bytes))
    if reading.passes == 1 or budget.strikes >= _STRIKES:
        return budget

    speed, best = reading.speed, budget.best
    if best is None or speed.positions >= _COMPARABLE_GROWTH * best.positions:
        if best and speed.seconds_per_token > _GAIN * best.seconds_per_token:
            slower = budget.strikes + 1 == _STRIKES and speed.seconds_per_token > best.seconds_per_token
            return replace(budget, strikes=budget.strikes + 1, target=best.largest if slower else budget.target)
        budget = replace(budget, best=speed, strikes=0)
    doubled = min(2 * speed.largest, MOST_POSITIONS)
    return budget if budget.strikes else replace(budget, target=max(budget.target, doubled))


def after_running_out(budget: Budget, positions: int) -> Budget:
    """`positions` is the size of the step's largest pass."""
    return replace(budget, ceiling=max(positions // 2, 1))
