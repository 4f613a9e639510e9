"""Gives the planner what is known of a run's memory: the model's state, the limits, and the passes measured so far."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any, Protocol

from ...config.facts import RunFacts
from ...config.tuning import state_bytes
from ...device.memory import DeviceMemory
from ...device.ranks import all_reduce_max
from ...patching import Method
from ...planning.info import RunInfo
from ...planning.strategy import Strategy
from ...protocols import Trainer
from ...run import Run
from ...step.ladder import Ladder
from ...step.layout import PassPlan
from ...step.memory import Load
from ...step.planner import CAUTION, Cut, Planner
from .. import bridge
from .gauges import held_by
from .limits import STEPS_TO_FORGET, MemoryLimits
from .model_state import LiveModel, ModelState
from .readings import Readings
from .reserving import Reserving

# What an estimate is multiplied by where a pass cannot be run again, or the user has set a limit: for a decoder like
# Llama, and for any other model.
_WARY, _WARY_OF_OTHERS = 1.5, 6
# Adam's bytes for each weight, with DeepSpeed's copy in float32.
_STATE_IN_DEEPSPEED = 12


class Attached(Protocol):
    """The last three change while a run goes on."""

    trainer: Trainer
    run: Run
    facts: RunFacts
    info: RunInfo
    allowed: Strategy


@dataclass
class StepState:
    """Of a step, or of a window of evaluation batches."""

    training: bool
    can_redo: bool = False
    batches: Sequence[Any] = ()
    granted: int = 0
    """Up to this size, a pass is no larger than the host's."""
    splits: bool = False
    """Whether its passes were cut to fit."""
    has_gradients: bool = False
    highest_rung: float = inf
    """After running out."""
    last_rung: int = 0
    last_samples: int = 0
    last_bound: float = inf
    """These three are of the pass that began last."""


class MemoryPlan:
    """It acts on an accelerator, under `memory_limit`, and on any device once a step has run out of memory."""

    def __init__(self, attachment: Attached) -> None:
        self.attachment, self._trainer = attachment, attachment.trainer
        self.device = DeviceMemory.of(self._trainer.args.device)
        setting = attachment.run.settings.tokens_per_pass
        self.fixed_budget = setting if isinstance(setting, int) else None
        """The user's, or that of a compiled model, which would compile again if it changed."""
        self.reserving = Reserving(self.device) if self.device else None
        self.pinned_bytes = 0
        """Of the host's RAM. torch keeps them for later passes."""
        self.start(0)

    def start(self, largest_drawn: int) -> None:
        """Each `train()` measures anew. A resumed one knows the host's largest micro-batch."""
        limit = self.attachment.run.settings.memory_limit
        self.largest_drawn = largest_drawn
        self.limits = MemoryLimits(inf if limit == "auto" else limit)
        self.live: LiveModel | None = None
        self.state: ModelState | None = None
        # Both are by whether it trains. A callback may evaluate within a step.
        self.readings = {training: Readings(self._trainer, self.device) for training in (False, True)}
        self.steps = {training: StepState(training) for training in (False, True)}
        self.in_one_kernel = False
        """Whether the last flat pass attended in one kernel for its row."""
        self.has_told = self._together = self._has_run_out = False
        self._steady, self._last_agreed = (0, 0), 0

    @property
    def acts(self) -> bool:
        return (self.has_limit or self._has_run_out) and self.attachment.allowed.uses("measure")

    @property
    def has_limit(self) -> bool:
        """It is the same on every rank."""
        return self._follows_device or self.limits.of_user < inf

    @property
    def _follows_device(self) -> bool:
        """A GPU's free memory differs between runs, and so would the passes."""
        return self.device is not None and not self._trainer.args.full_determinism

    def begin(self, training: bool, can_redo: bool, batches: Sequence[Any]) -> None:
        """Of a step, or of a window of evaluation batches."""
        step = self.steps[training] = StepState(training, can_redo, batches, self.fixed_budget or self.largest_drawn)
        if training or (self.acts and self.state is None):
            self._read_state()
        if self.acts:
            self._read_limits(step)

    def _read_state(self) -> None:
        attachment = self.attachment
        if self.live is None or self.live.strategy is not attachment.allowed:
            live = LiveModel(self._trainer, attachment.info, attachment.allowed, self.device)
            live.layers.most_calls = self.live.layers.most_calls if self.live else 1
            self.live, self._together = live, bridge.runs_layers_together(self._trainer, attachment.facts)
        if (state := self.live.state()) != self.state:
            self.readings[True] = Readings(self._trainer, self.device, state.gradient_bytes)
        self.state = state

    def _read_limits(self, step: StepState) -> None:
        assert self.state is not None
        trainer, readings = self._trainer, self.readings[step.training]
        readings.begin()
        to_come = self._state_to_come(self.state) if step.training and readings.is_first_step else 0
        capacity = self.device.capacity() if self.device and self._follows_device else inf
        self.limits.begin(trainer.state.global_step, self.held(step), capacity, to_come)

    def _state_to_come(self, state: ModelState) -> int:
        """Of the optimizer, before its first step with these weights."""
        trainer = self._trainer
        if trainer.is_deepspeed_enabled:
            return state.trained_numbers * _STATE_IN_DEEPSPEED
        if len(getattr(trainer.optimizer, "state", ())) >= sum(state.trained):
            return 0
        weight_bytes = state.gradient_bytes / max(state.trained_numbers, 1)
        return int(state.trained_numbers * state_bytes(str(trainer.args.optim), weight_bytes))

    def held(self, step: StepState) -> int:
        return self.device.held() if self.device else held_by(self._trainer, step.batches)

    def planner(self, step: StepState, held: int, can_redo: bool) -> Planner:
        assert self.state is not None
        limits, ladder, caution = self.limits, self._ladder(step), CAUTION
        if limits.of_user < inf or self._has_run_out or not can_redo:
            caution = _WARY if self.state.is_plain else _WARY_OF_OTHERS
        if step.highest_rung < inf:
            highest = int(step.highest_rung)
            ladder = ladder._replace(host=min(ladder.host, highest), highest=highest)
        room = limits.hard - held, limits.growth(can_redo) - held
        memory = self.readings[step.training].memory
        return Planner(self.state.costs, ladder, *room, step.granted, step.training, memory, caution, limits.gap)

    def _ladder(self, step: StepState) -> Ladder:
        return self.state.ladder if self.state and step.training else Ladder()

    def with_calls(self, load: Load, step: StepState, last: bool = False) -> Load:
        """A loss may run the model more than once. A pass is foreseen to do so as often as any has."""
        if not (step.training and self.live):
            return load
        calls = self.live.layers.calls if last else self.live.layers.most_calls
        return load if calls == 1 else load.repeated(calls)

    def budget(self, training: bool, largest: int, cut: Cut[PassPlan]) -> int:
        """`largest` is the host's largest micro-batch in this step."""
        step, floor = self.steps[training], max(self.largest_drawn, largest)
        self.largest_drawn = floor if training else self.largest_drawn
        # An earlier one may have been drawn before the optimizer had a state, or on another GPU.
        step.granted = self.fixed_budget or (floor if step.can_redo or not self.device else largest)
        step.splits = True
        if not self.acts:
            return self.fixed_budget or floor
        planner = self.planner(step, self.limits.resting, step.can_redo)
        may_grow = bool(planner.memory.readings) and self.attachment.allowed.uses("grow")
        with_calls = replace(cut, load_of=lambda planned: self.with_calls(cut.load_of(planned), step))
        return planner.budget(with_calls, self.fixed_budget, may_grow)

    def can_sync_within(self, load: Load | None) -> bool:
        """Whether a pass like this has been measured, and it fits although it could then not be run again."""
        if not (self.acts and load):
            return False
        step = self.steps[True]
        planner, load = self.planner(step, self.held(step), can_redo=False), self.with_calls(load, step)
        first = not step.has_gradients
        choice = planner.choose(load, first)
        return choice.fits and planner.memory.has_seen(load, first, choice.rung)

    def agreed(self, rung: int) -> int:
        """The lowest rung of the ranks that run their layers together. Collective for those."""
        if not self._together:
            return rung
        (until, highest), step = self._steady, self._trainer.state.global_step
        rung = -all_reduce_max(self._trainer.args.device, [-(min(rung, highest) if step < until else rung)])[0]
        # ZeRO-3 prefetches by the order of modules, which changes with the rung. So once it falls it stays down.
        if rung < self._last_agreed and self._trainer.is_deepspeed_enabled and not self.readings[True].is_young:
            self._steady = step + STEPS_TO_FORGET, rung
        self._last_agreed = rung
        return rung

    def can_retry(self, training: bool) -> bool:
        """Whether a step that has run out of memory has yet to be tried with as little as it can take."""
        step = self.steps[training]
        return step.can_redo and step.highest_rung > self._ladder(step).lowest

    def ran_out(self, training: bool, largest_pass: int = 0) -> None:
        """The step starts again with each sample alone: checkpointed, and if that has failed, on the lowest rung."""
        step = self.steps[training]
        self._has_run_out, step.has_gradients = True, False
        self.limits.ran_out(self._trainer.state.global_step, step.last_bound)
        if not self.acts:  # Its size is all that there is to go by.
            self.fixed_budget = max((largest_pass or step.granted) // 2, 1) if training else self.fixed_budget
            step.highest_rung = 0
            return
        self._read_state()
        self._read_limits(step)
        ladder = self._ladder(step)
        was_frugal = step.highest_rung < inf or (step.last_samples == 1 and step.last_rung <= ladder.checkpointed)
        step.highest_rung = ladder.lowest if was_frugal else max(ladder.checkpointed, ladder.lowest)

    def before_evaluating(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        """No count shows how much a batch will generate, which each call may set anew."""
        if getattr(self._trainer.args, "predict_with_generate", False):
            self.readings[False] = Readings(self._trainer, self.device)
        return self.make_room(original, *args, **kwargs)

    def make_room(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        """Evaluation, generation and saving may need memory that torch has kept from large passes."""
        if self.reserving and self.reserving.has_grown:
            self.reserving.release()
        return original(*args, **kwargs)
