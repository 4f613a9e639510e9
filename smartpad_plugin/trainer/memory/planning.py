"""Foresees each pass's memory, chooses the layers that it keeps, and measures the passes that are new."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from math import inf
from typing import Any, Protocol

import numpy as np

from ...config.facts import RunFacts
from ...device.memory import DeviceMemory, is_out_of_memory
from ...device.ranks import all_reduce_max
from ...models.calls import Calls
from ...models.checkpoints import Layers
from ...models.loads import load_of_batch, load_of_calls, load_of_pass
from ...models.parts import find_model, text_config
from ...models.runner import ModelSetup
from ...passes.build import AnyPass, Pass
from ...planning.strategy import Strategy
from ...protocols import Trainer
from ...run import Run
from ...step.budget import FILLS_A_GPU
from ...step.memory import MOST_READINGS, Bytes, Load, MemoryModel, Reading, most_kept, peaks_by_kept
from .. import bridge
from .failure import Shape, does_not_fit, shape_of
from .gauges import Timeline, held_by
from .room import STEPS_TO_FORGET, Room

_FILLS_A_CPU = 256
# Where ranks go only a little beyond what they have survived, a pass that comes near that bound is always measured.
_BOLD = 1.1
STEPS_BETWEEN_READINGS = 50


class _Attached(Protocol):
    """The last two change while a run goes on."""

    trainer: Trainer
    run: Run
    facts: RunFacts
    allowed: Strategy


@dataclass
class Usage:
    """Of one pass. It is complete when that has ended."""

    recomputed: float = 0
    """The share of the layers that are computed twice."""
    peak: int = 0
    """In bytes, or 0 if it was not seen."""
    around_loss: bridge.AroundLoss | None = None
    """What the pass's `compute_loss` has to run within."""


class MemoryPlan:
    """It acts on an accelerator, under `memory_limit`, and on any device once a step has run out of memory."""

    def __init__(self, attachment: _Attached) -> None:
        self._attachment, self._trainer = attachment, attachment.trainer
        self.device = DeviceMemory.of(self._trainer.args.device)
        self.has_grown = False
        self.start()

    def start(self) -> None:
        """Each `train()` measures anew."""
        limit = self._attachment.run.settings.memory_limit
        self._room, self._models = Room(inf if limit == "auto" else limit), (MemoryModel(), MemoryModel())
        self._layers: Layers | None = None
        self._allowed: Any = None
        self._measured_for: Any = None
        self._batches: Sequence[Any] = ()
        self._first_step: int | None = None
        self._steady = 0, 0
        """Until this step, no pass keeps more than this many layers."""
        self._redoable = [False, False]
        """Of an evaluation and of a step, within which a callback may evaluate."""
        self._training = self._is_first = self._together = False
        self._has_run_out = self._redoing = self._has_told = False
        self._kept, self._predicted, self._surplus_lapses = 0, inf, 0
        self._in_one_kernel = False
        """Whether the last flat pass attended in one kernel for its row."""

    @property
    def acts(self) -> bool:
        # A GPU's free memory differs between runs, and so would the passes.
        follows_device = self.device is not None and not self._trainer.args.full_determinism
        return self._attachment.allowed.uses("measure") and (
            follows_device or self._room.limit < inf or self._has_run_out
        )

    @property
    def _model(self) -> MemoryModel:
        return self._models[self._training]

    @property
    def _can_redo(self) -> bool:
        return self._redoable[self._training]

    @property
    def _growth_limit(self) -> float:
        return self._room.growth_limit(self._can_redo, self._together)

    @property
    def _is_wary(self) -> bool:
        """Whether a pass that cannot be foreseen is made as small as it can be. Otherwise it is the host's."""
        return self._room.limit < inf or self._has_run_out

    def begin(self, training: bool, can_redo: bool, batches: Sequence[Any]) -> None:
        """Of a step, or of a window of evaluation batches."""
        self._training, self._is_first, self._redoing = training, True, False
        self._redoable[training], self._batches = can_redo, batches
        if training and self._allowed is not self._attachment.allowed:
            self._allowed, layers = self._attachment.allowed, Layers(self._trainer.model)
            layers.most_calls, self._layers = self._layers.most_calls if self._layers else 1, layers
            if (measured_for := (len(layers), self._has_a_choice)) != self._measured_for:
                self._measured_for = measured_for
                self._model.readings.clear()
            self._together = bridge.runs_layers_together(self._trainer, self._attachment.facts)
        if self.acts:
            step, device = self._trainer.state.global_step, None if self._trainer.args.full_determinism else self.device
            self._first_step = step if self._first_step is None and training else self._first_step
            self._model.surplus *= step < self._surplus_lapses
            self._room.begin(step, self._held(), device.capacity() if device else inf)

    def size(self, wanted: int, granted: int, may_shrink: bool) -> int:
        """The budget. Up to `granted` a pass only has to fit. It `may_shrink` so that fewer layers are recomputed."""
        model, resting = self._model, self._room.resting
        if not model.readings:
            return 1 if self._is_wary or (self._training and not self._can_redo) else granted
        size = min(granted, model.size_within(self._room.hard_limit - resting, 0))
        size = max(size, min(wanted, model.size_within(self._growth_limit - resting, 0)))
        if may_shrink and self._training and (most := self._bounds()[1]):
            room = self._growth_limit if most > self._bounds()[2] else self._room.hard_limit
            size = min(size, max(model.size_within(room - resting, most), FILLS_A_GPU if self.device else _FILLS_A_CPU))
        return max(int(size), 1)

    def with_load(self, step_pass: Pass, setup: ModelSetup) -> Pass:
        return replace(step_pass, load=load_of_pass(step_pass, setup, self._in_one_kernel)) if self.acts else step_pass

    def fits(self, step_pass: Pass, granted: int) -> bool:
        """Whether it fits at any place in its step, with as few layers kept as may be."""
        found = (self._model.predict(self._with_calls(step_pass.load), first) for first in (True, False))
        later, fewest = self._model.gradient_bytes, self._bounds()[0]
        peaks = [own[fewest] + more for own, more in zip(found, (0, later), strict=True) if own is not None]
        if not peaks:
            return step_pass.size <= granted and not self._is_wary
        return bool(
            self._room.resting + max(peaks)
            <= (self._room.hard_limit if step_pass.size <= granted else self._growth_limit)
        )

    def is_routine(self, step_pass: AnyPass) -> bool:
        """Whether a pass like this one has been seen to fit."""
        if not isinstance(step_pass, Pass):
            return False
        load = self._with_calls(step_pass.load)
        if not self.acts or (peaks := self._model.predict(load, self._is_first)) is None:
            return False
        return self._model.has_seen(load, self._is_first, self._choose(self._held() + peaks))

    def ran_out(self) -> None:
        """The step starts again, with as little memory as it can take."""
        self._room.ran_out(self._trainer.state.global_step, self._predicted)
        self._has_run_out = True
        self.begin(self._training, self._can_redo, self._batches)
        self._redoing = True

    @contextmanager
    def training(self, step_pass: AnyPass, calls: Calls | None = None) -> Iterator[Usage]:
        """Around a `training_step`. The pass begins at its loss, since GRPO only then has its rows."""
        layers, has_begun, self._training, self._predicted = self._layers, False, True, inf
        assert layers is not None
        built = step_pass if isinstance(step_pass, Pass) else None

        def around_loss(call: bridge.LossCall) -> AbstractContextManager[None]:
            nonlocal has_begun
            if has_begun:
                return nullcontext()
            has_begun = True
            timeline = until_after_backward.enter_context(self._planned(built, call.inputs, calls, usage))
            usage.recomputed = 1 - self._kept / len(layers) if layers else 0
            return layers.keeping(self._kept, timeline.watch if timeline and self._has_a_choice else None)

        usage = replace(self.as_the_host(), around_loss=around_loss if self.acts else None)
        with ExitStack() as until_after_backward:
            yield usage
        self._note_attention(built)

    def as_the_host(self) -> Usage:
        """Of a pass that is not planned."""
        return Usage(1 - self._layers.kept_by_host() / len(self._layers) if self._layers else 0)

    @contextmanager
    def evaluating(self, step_pass: Pass) -> Iterator[None]:
        self._predicted, self._training = inf, False
        with self._planned(step_pass, None, None, Usage()) if self.acts else nullcontext():
            yield
        self._note_attention(step_pass)

    def _note_attention(self, step_pass: Pass | None) -> None:
        if step_pass and step_pass.spans:
            self._in_one_kernel = not step_pass.spans.in_buckets

    def _held(self) -> int:
        return self.device.held() if self.device else held_by(self._trainer, self._batches)

    def _device_peak(self) -> int:
        return self.device.peak() if self.device else 0

    def _bounds(self) -> tuple[int, int, int]:
        """The fewest and the most layers that may be kept, and the host's number."""
        if not (self._training and self._layers):
            return 0, 0, 0
        strategy, host = self._attachment.allowed, self._layers.kept_by_host()
        return 0 if strategy.uses("recompute") else host, len(self._layers) if strategy.uses("keep") else host, host

    @property
    def _has_a_choice(self) -> bool:
        return self._bounds()[0] < self._bounds()[1]

    def _with_calls(self, load: Load, last: bool = False) -> Load:
        """A loss may run the model more than once. A pass is foreseen to do so as often as any has."""
        layers = self._layers if self._training else None
        return {**load, "calls": layers.calls if last else layers.most_calls} if layers else load

    def _choose(self, peaks: Bytes | None) -> int:
        fewest, most, host = self._bounds()
        if peaks is None or self._redoing:
            return fewest if self._is_wary else host
        return max(
            fewest, min(most_kept(peaks, self._room.hard_limit), host), min(most_kept(peaks, self._growth_limit), most)
        )

    def _agreed(self, kept: int) -> int:
        """ZeRO-3 prefetches by the order of modules, which changes with this number. So once it falls it stays down."""
        (until, most), step = self._steady, self._trainer.state.global_step
        kept = -all_reduce_max(self._trainer.args.device, [-(min(kept, most) if step < until else kept)])[0]
        # Otherwise it is still growing.
        is_full = self._growth_limit == self._room.growth_limit(self._can_redo, together=False)
        if kept < self._kept and is_full and self._trainer.is_deepspeed_enabled:
            self._steady = step + STEPS_TO_FORGET, kept
        return kept

    @contextmanager
    def _planned(
        self, step_pass: Pass | None, inputs: Any, calls: Calls | None, usage: Usage
    ) -> Iterator[Timeline | None]:
        """Yields a timeline if the pass is measured."""
        model, room, first = self._model, self._room, self._is_first or not self._training
        own = find_model(self._trainer.model)
        load = self._with_calls(
            step_pass.load if step_pass else load_of_batch(inputs, text_config(own) if own else None)
        )
        given = calls and calls.micro_batch
        if calls:
            load = {**load, **load_of_calls(given), **({} if calls.will_flatten(given) else {"rows as given": 1})}
        held, self._is_first = self._held(), False
        model.gradient_bytes = max(model.gradient_bytes, 0 if first else held - room.resting)
        peaks = None if (found := model.predict(load, first)) is None else held + found
        kept = self._choose(peaks)
        if self._training:
            self._kept = kept = self._agreed(kept) if self._together else kept
            self.has_grown |= kept > self._bounds()[2]
        self._predicted = predicted = inf if peaks is None else float(peaks[kept])
        is_new = len(model.readings) < MOST_READINGS and not model.has_seen(load, first, kept)
        is_due = self.device is not None and first and self._training and self._is_due()
        measures = (
            is_new or is_due or predicted >= room.hard_limit or (self._together and predicted > _BOLD * room.survived)
        )
        shape = shape_of(step_pass, inputs)
        timeline = Timeline(self.device, self._trainer.args.device, held) if measures else None
        before = self._device_peak()
        try:
            with timeline.gauge.measuring() if timeline else nullcontext():
                yield timeline
        except Exception as error:
            if is_out_of_memory(error) and shape.rows == 1 and kept == self._bounds()[0]:
                raise self._failure(shape, predicted, timeline.gauge.reached() if timeline else held, kept) from error
            raise
        if timeline:
            peak = held + max(timeline.stretches)
        elif (peak := self._device_peak()) <= before:
            peak = 0  # The device's peak is this pass's only if it has risen.
        usage.peak, load = peak, self._with_calls(load, last=True)
        if calls and calls.distinct < 1:
            load = {**load, **load_of_calls(given, calls.distinct)}
        self._learn(held, peak, timeline, Reading(load, step_pass.size if step_pass else 0, first, kept, np.zeros(0)))
        if min(peak, predicted) > room.limit:
            available = f"`smartpad.memory_limit` allows {room.limit:,}"
            raise does_not_fit(self._attachment.facts, shape, f"{peak:,}", available, self._how(kept))
        self._tell(step_pass, kept, predicted)

    def _is_due(self) -> bool:
        """The device shows no peak below an earlier one, so a pass is measured now and then."""
        return bool(self._trainer.state.global_step % STEPS_BETWEEN_READINGS == 0)

    def _learn(self, held: int, peak: int, timeline: Timeline | None, reading: Reading) -> None:
        trainer, model, typical = self._trainer, self._model, self._trainer.state.global_step != self._first_step
        steps_optimizer = trainer.is_deepspeed_enabled and trainer.accelerator.sync_gradients
        if peak > self._predicted and typical and not steps_optimizer:
            model.surplus += peak - self._predicted
            self._surplus_lapses = trainer.state.global_step + STEPS_TO_FORGET
        self._room.survived = max(self._room.survived, peak)
        if timeline:
            peaks = peaks_by_kept(timeline.stretches, timeline.calls, len(self._layers or ()) * self._training)
            model.add(reading._replace(peaks=peaks, typical=typical))

    def _failure(self, shape: Shape, predicted: float, reached: int, kept: int) -> Exception:
        """On a CPU, what the pass had reached is all that is known to be there."""
        available = int(self._room.capacity) if self._room.capacity < inf else reached
        needed = f"up to {predicted:,.0f}" if available < predicted < inf else f"more than {available:,}"
        return does_not_fit(self._attachment.facts, shape, needed, f"{available:,} are available", self._how(kept))

    def _how(self, kept: int) -> str:
        if not self._training:
            return "in an evaluation"
        return "with checkpointing as it is set" if kept else "with every layer checkpointed"

    def _tell(self, step_pass: Pass | None, kept: int, predicted: float) -> None:
        if (
            self._has_told
            or not (self._training and self._layers)
            or self._trainer.state.global_step == self._first_step
        ):
            return
        self._has_told = predicted < inf and self._room.hard_limit < inf
        if self._has_told:
            what = f"a pass of {step_pass.positions:,} positions" if step_pass else "a micro-batch"
            layers, room = f"{kept} of {len(self._layers)} layers", f"{self._room.hard_limit / 1e9:.3g} GB"
            self._attachment.run.log.info(
                f"memory: {what} keeps the activations of {layers}, and takes up to {predicted / 1e9:.3g} of {room}. "
                "Each later pass chooses anew."
            )
