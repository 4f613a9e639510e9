"""Keeps one trainer's budget: measures its steps on the card, and says how large the next passes may be."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..models.runner import Ran
from ..step.budget import Budget, Cost, Reading, Speed, after_drawing, after_running_out, after_step, allowance
from ..step.passes import Pass
from . import bridge
from .card import card_of


class Budgeting:
    def __init__(self, trainer: Any, setting: int | str | None) -> None:
        self._trainer = trainer
        self._fixed = setting if isinstance(setting, int) else None
        self._card = card_of(trainer)
        self._has_grown = False
        self.budget = Budget()

    def start(self, saved: dict[str, Any]) -> None:
        """`saved` is from a checkpoint, or empty. A number that the user sets outranks it."""
        self.budget = Budget() if self._fixed else Budget(**saved)

    def fix(self, size: int) -> None:
        """For a compiled model, which would compile again if the budget grew."""
        self._fixed = size

    def for_training(self, largest: int, longest: int) -> int:
        self.budget = after_drawing(self.budget, largest)
        size = self.for_evaluation(largest, longest)
        self._has_grown |= size > largest
        return size

    def for_evaluation(self, largest: int, longest: int) -> int:
        """Evaluation keeps no activations, so it fits where training does."""
        if self._fixed:
            return min(self._fixed, max(self.budget.ceiling or self._fixed, largest))
        free = self._card.free_bytes() if self._card else None
        return allowance(self.budget, largest, longest, free, bridge.can_redo_step(self._trainer))

    def ran_out(self, positions: int) -> None:
        self.budget = after_running_out(self.budget, positions)

    @contextmanager
    def measuring(self, passes: Sequence[Pass], answers: bool) -> Iterator[list[Ran]]:
        """Yields a list for the results. With `answers`, the trainer gets rows without prompts, and their logits."""
        card, results = self._card, list[Ran]()
        if card is None or self._fixed:
            yield results
            return
        start, resting, earlier_peak = card.now(), card.held_bytes(), card.peak_bytes()
        yield results
        seconds, held, peak = card.now() - start, card.held_bytes(), card.peak_bytes()
        # The first pass began without gradients, and the second with them. Each gives a bound.
        firsts = zip(passes, results, (resting, held), strict=False)
        costs = [_cost(each, ran.linear, peak - before, answers) for each, ran, before in firsts]
        sizes = [each.size for each in passes]
        speed = Speed(sum(sizes) / len(sizes), seconds / sum(each.real_tokens for each in passes), max(sizes))
        cost = min(costs, key=lambda each: each.bytes_per_position)
        self.budget = after_step(self.budget, Reading(len(passes), speed, cost, peak > earlier_peak, held - resting))

    def make_room(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Evaluation, generation and saving may need memory that torch has kept from large passes."""
        if self._card and self._has_grown:
            self._card.release()
            self._has_grown = False
        return original(*args, **kwargs)


def _cost(each: Pass, linear: bool, taken_bytes: int, answers: bool) -> Cost:
    # A later pass may have as many logits as the budget allows, also if this one had few.
    positions = min(each.positions, each.inputs["input_ids"].numel()) if answers else each.positions
    return Cost(max(taken_bytes, 1) / positions, None if linear else each.sample_length)
