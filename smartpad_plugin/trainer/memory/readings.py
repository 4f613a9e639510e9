"""Decides which passes are measured, and adds what they took to the bounds."""

from math import inf

from ...device.memory import DeviceMemory
from ...protocols import Trainer
from ...step.memory import MOST_READINGS, Bytes, Load, MemoryModel, Reading, peaks_by_rung
from .gauges import AllocatorHistory, Tensors, Timeline
from .limits import STEPS_TO_FORGET

# A device shows no peak below an earlier one, so a pass is measured now and then.
STEPS_BETWEEN_READINGS = 50
# A bound is loose for a pass that is this many times as large as any measured one.
_FAR = 1.25
# Passes that are merely new. A step of many would otherwise crowd out all other readings.
_MOST_IN_A_STEP = 3
_YOUNG_STEPS = 3


class Readings:
    """Of training in one state of the model, or of evaluation."""

    def __init__(self, trainer: Trainer, device: DeviceMemory | None, gradient_bytes: int = 0) -> None:
        self._trainer, self._device = trainer, device
        self.memory = MemoryModel(gradient_bytes)
        self._steps = self._taken = self._most_left = self._surplus_lapses = 0
        self._last_step: int | None = None

    def begin(self) -> None:
        """Of a step, or of a window of evaluation batches."""
        step = self._trainer.state.global_step
        self._steps += step != self._last_step
        self._last_step, self._taken = step, 0
        if step >= self._surplus_lapses:
            self.memory.surplus = 0

    @property
    def is_first_step(self) -> bool:
        return self._steps <= 1

    @property
    def is_young(self) -> bool:
        return self._steps <= _YOUNG_STEPS

    def note_gradients(self, left: int) -> None:
        """What a step's earlier passes have left takes the place of the estimate."""
        self.memory.gradient_bytes = self._most_left = max(self._most_left, left)

    def timeline_for(
        self, load: Load, first: bool, rung: int, held: int, is_safe: bool, stops_at: float
    ) -> Timeline | None:
        """None if the pass is not worth measuring. It `is_safe` if a bound says that it fits."""
        if is_safe and self.memory.growth(load) <= _FAR and not self._is_wanted(load, first, rung):
            return None
        self._taken += 1
        if self._device and self._device.can_trace() and stops_at == inf:
            return Timeline(AllocatorHistory(self._device))
        return Timeline(Tensors(self._trainer.args.device.type, held, stops_at))

    def _is_wanted(self, load: Load, first: bool, rung: int) -> bool:
        is_due = self._trainer.state.global_step % STEPS_BETWEEN_READINGS == 0
        if is_due and self._device and not self._taken:
            return True
        has_room = is_due or len(self.memory.readings) < MOST_READINGS
        return has_room and self._taken < _MOST_IN_A_STEP and not self.memory.has_seen(load, first, rung)

    def add(self, load: Load, first: bool, rung: int, timeline: Timeline, layers: int) -> Bytes:
        """Return the peak that the pass would have had on each rung."""
        peaks, floor = peaks_by_rung(timeline.stretches, timeline.calls, layers)
        self.memory.add(Reading(load, first, rung, peaks, floor, typical=not (self.is_first_step and layers)))
        return peaks

    def note_excess(self, excess: float) -> None:
        """Of a pass's peak over its bound. A first step, and DeepSpeed's last pass, hold more than the pass."""
        trainer = self._trainer
        steps_optimizer = trainer.is_deepspeed_enabled and trainer.accelerator.sync_gradients
        if excess > 0 and not (self.is_first_step or steps_optimizer):
            self.memory.surplus += excess
            self._surplus_lapses = trainer.state.global_step + STEPS_TO_FORGET
