"""Keeps one trainer's budget: times its steps on a GPU, and says how large the next passes may be."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ...passes.build import Pass
from ...patching import Method
from ...protocols import Trainer
from ...step.budget import Budget, Speed, after_step, can_grow
from .planning import MemoryPlan


class Budgeting:
    def __init__(self, trainer: Trainer, memory: MemoryPlan, setting: int | str | None) -> None:
        self._memory, self._device = memory, None if trainer.args.full_determinism else memory.device
        self._fixed = setting if isinstance(setting, int) else None
        self.granted = 0
        """The size that this step's passes would have if memory were not planned."""
        self.budget = Budget()

    def start(self, saved: dict[str, Any]) -> None:
        """`saved` is from a checkpoint, or empty. A number that the user sets outranks it."""
        self.budget = Budget(**{} if self._fixed else {name: saved.get(name, 0) for name in Budget().saved()})
        self._memory.start()

    def fix(self, size: int) -> None:
        """For a compiled model, which would compile again if the budget grew."""
        self._fixed = size

    def for_training(self, can_redo: bool, largest: int) -> int:
        self.budget = replace(self.budget, floor=max(self.budget.floor, largest))
        return self.allowed(can_redo, largest)

    def allowed(self, can_redo: bool, largest: int) -> int:
        """For a step or an evaluation whose largest micro-batch has `largest` positions."""
        floor = self._fixed or max(self.budget.floor, largest)
        # The floor may have been drawn before the optimizer had a state, or on another GPU.
        self.granted = self._fixed or (floor if can_redo or not self._device else largest)
        if not self._memory.acts:
            return floor
        size = self._memory.size(self._fixed or max(floor, self.budget.target), self.granted, not self._fixed)
        self._memory.has_grown |= size > largest
        return size

    def ran_out(self, size: int) -> None:
        """`size` is that of the step's largest pass. It is all there is to go by where memory is not measured."""
        self._memory.ran_out()
        if not self._memory.acts:
            self._fixed = max(size // 2, 1)

    @contextmanager
    def timing(self, passes: Sequence[Pass]) -> Iterator[None]:
        if self._device is None or self._fixed or not self._memory.acts or not can_grow(self.budget, len(passes)):
            yield
            return
        start = time.perf_counter()  # Reading the step has waited for the device.
        sizes = [step_pass.size for step_pass in passes]
        yield
        seconds = (self._device.now() - start) / sum(step_pass.real_tokens for step_pass in passes)
        self.budget = after_step(self.budget, len(passes), Speed(sum(sizes) / len(sizes), seconds, max(sizes)))

    def make_room(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        """Evaluation, generation and saving may need memory that torch has kept from large passes."""
        if self._memory.device and self._memory.has_grown:
            self._memory.device.release()
            self._memory.has_grown = False
        return original(*args, **kwargs)
