"""Has each pass save what the planner chooses, and follows the memory that it then takes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from math import inf
from typing import Any

from ...device.host_ram import pinnable_bytes
from ...device.memory import is_out_of_memory
from ...models.calls import Calls
from ...models.loads import counts_of_calls, load_of_batch
from ...models.parts import find_model, text_config
from ...models.saving.offload import pinned_bytes
from ...passes.build import AnyPass, Pass
from ...step.ladder import Saves
from ...step.memory import Load
from ...step.planner import CAUTION
from .. import bridge
from .failure import Shortage, does_not_fit, lacks_host_ram, longest_that_fits, shape_of
from .gauges import Timeline
from .planning import MemoryPlan, StepState


@dataclass
class Usage:
    """Of one pass. It is complete when that has ended."""

    recomputed: float = 0
    """The share of the layers that are computed twice."""
    peak: int = 0
    """In bytes, or 0 if it was not seen."""
    around_loss: bridge.AroundLoss | None = None
    """What the pass's `compute_loss` has to run within."""


def usage_of_host(plan: MemoryPlan) -> Usage:
    """Of a pass that is not planned."""
    kept = plan.state.kept_by_host if plan.state else ()
    return Usage(1 - sum(kept) / len(kept) if kept else 0)


@contextmanager
def follow_training(plan: MemoryPlan, step_pass: AnyPass, calls: Calls | None, is_final: bool) -> Iterator[Usage]:
    """Around a `training_step`. With `is_final`, other ranks wait for this pass, so it cannot be run again."""
    step, usage, has_begun = plan.steps[True], usage_of_host(plan), False

    def around_loss(call: bridge.LossCall) -> AbstractContextManager[None]:
        """The pass begins here, since GRPO only now has its rows."""
        nonlocal has_begun
        if has_begun or plan.live is None:
            return nullcontext()
        has_begun, layers = True, plan.live.layers
        if not plan.acts:
            return layers.saving(Saves(kept=sum(layers.kept_by_host())), stops_early=stops_early)
        planned = PlannedPass(plan, step, step_pass, call.inputs, calls, step.can_redo and not is_final)
        timeline = until_after_backward.enter_context(planned.running(usage))
        ladder = plan.live.state().ladder
        watch = timeline if ladder.lowest < ladder.highest else None
        return layers.saving(planned.saves, plan.attachment.info.kernel_multiple or 1, watch, stops_early)

    is_reentrant = plan.attachment.info.models[0].checkpointing == "reentrant"
    stops_early = is_reentrant and plan.attachment.allowed.uses("stop_early")
    usage.around_loss = around_loss if plan.acts or stops_early else None
    with ExitStack() as until_after_backward:
        yield usage
    _note_attention(plan, step_pass)


@contextmanager
def follow_evaluation(plan: MemoryPlan, step_pass: AnyPass, was_cut: bool) -> Iterator[None]:
    """Around a `prediction_step`. Unless the pass `was_cut` to fit, only `memory_limit` is a reason to follow it."""
    with ExitStack() as stack:
        if plan.acts and (was_cut or plan.limits.of_user < inf):
            if not was_cut:
                plan.begin(training=False, can_redo=plan.steps[False].can_redo, batches=[step_pass.inputs])
            step = plan.steps[False]
            planned = PlannedPass(plan, step, step_pass, step_pass.inputs, None, step.can_redo)
            stack.enter_context(planned.running(Usage()))
        yield
    _note_attention(plan, step_pass)


def _note_attention(plan: MemoryPlan, step_pass: AnyPass) -> None:
    if isinstance(step_pass, Pass) and step_pass.spans:
        plan.in_one_kernel = not step_pass.spans.in_buckets


class PlannedPass:
    """Chooses its rung when it is made, which is collective where ranks run their layers together."""

    def __init__(
        self, plan: MemoryPlan, step: StepState, step_pass: AnyPass, inputs: Any, calls: Calls | None, can_redo: bool
    ) -> None:
        self._plan, self._step, self._calls, self._readings = plan, step, calls, plan.readings[step.training]
        built, own = step_pass if isinstance(step_pass, Pass) else None, find_model(plan.attachment.trainer.model)
        self._given = (built and built.load) or load_of_batch(inputs, text_config(own) if own else None)
        if calls and not calls.will_flatten(calls.micro_batch):
            self._given = self._given._replace(counts={**self._given.counts, "rows as given": 1})
        self._shape = shape_of(built, inputs)
        self.load = plan.with_calls(self._load(distinct=1), step)
        self._held, self._first = plan.held(step), not step.has_gradients
        if not self._first:
            self._readings.note_gradients(self._held - plan.limits.resting)
        self._planner = plan.planner(step, self._held, can_redo)
        self.choice = self._planner.choose(self.load, self._first)
        self._wanted = plan.agreed(self.choice.rung) if step.training else self.choice.rung
        self.rung = self._within_host_ram(self._wanted)
        self.saves = self._planner.ladder.saves(self.rung)

    def _load(self, distinct: float) -> Load:
        load, calls = self._given if self._step.splits else self._given._replace(samples=1), self._calls
        if calls is None:
            return load
        return load._replace(counts={**load.counts, **counts_of_calls(calls.micro_batch, distinct)})

    @property
    def _pinned_by_a_layer(self) -> int:
        return max(pinned_bytes(int(self.load.positions * self._planner.costs.state_bytes)), 1)

    def _within_host_ram(self, rung: int) -> int:
        layers = self._planner.ladder.layers
        if rung >= layers:
            return rung
        return max(rung, layers - (pinnable_bytes() + self._plan.pinned_bytes) // self._pinned_by_a_layer)

    @contextmanager
    def running(self, usage: Usage) -> Iterator[Timeline | None]:
        """Yields a timeline if the pass is measured."""
        plan, step, choice, ladder = self._plan, self._step, self.choice, self._planner.ladder
        bound = self._held + choice.peak if choice.is_measured and self.rung <= choice.rung else inf
        step.has_gradients = step.training
        step.last_rung, step.last_samples, step.last_bound = self.rung, self.load.samples, bound
        plan.pinned_bytes = max(plan.pinned_bytes, self.saves.offloaded * self._pinned_by_a_layer)
        usage.recomputed = 1 - self.saves.kept / ladder.layers if ladder.layers else 0

        is_safe, is_least = choice.is_measured and choice.fits, self.load.samples == 1 and self._wanted == ladder.lowest
        may_stop = not step.training or (step.can_redo and not is_least)
        stops_at = plan.limits.of_user if may_stop and not is_safe else inf
        timeline = self._readings.timeline_for(self.load, self._first, self.rung, self._held, is_safe, stops_at)
        try:
            with self._reserving() as is_fresh, self._measuring(timeline, usage, is_fresh):
                yield timeline
        except Exception as error:
            if not (is_out_of_memory(error) and (is_least or self.rung > self._wanted)):
                raise
            reached = timeline.gauge.reached() if timeline else self._held
            raise self._failure(reached, by_user=reached > stops_at, has_ended=False) from error
        self._readings.note_excess(usage.peak - bound)
        if is_least and usage.peak > plan.limits.of_user:
            raise self._failure(usage.peak, by_user=True, has_ended=True)
        if is_safe and ladder.layers and plan.limits.hard < inf and not (plan.has_told or self._readings.is_first_step):
            self._tell()

    def _reserving(self) -> AbstractContextManager[bool]:
        reserving, limits, load, needs = self._plan.reserving, self._plan.limits, self.load, self.choice.reserved
        if reserving is None or limits.capacity == inf:
            return nullcontext(False)
        reserving.has_grown |= self.rung > self._planner.ladder.host or load.size > self._step.granted
        return reserving.around(limits, load.positions, needs, needs <= self._planner.growth_limit)

    @contextmanager
    def _measuring(self, timeline: Timeline | None, usage: Usage, is_fresh: bool) -> Iterator[None]:
        device, ladder = self._plan.device, self._planner.ladder
        if timeline:
            with timeline.gauge.measuring():
                yield
            usage.peak = self._held + max(timeline.stretches)
            load = self._plan.with_calls(self._load(self._calls.distinct if self._calls else 1), self._step, last=True)
            peaks = self._readings.add(load, self._first, self.rung, timeline, ladder.layers)
            if device and is_fresh and self._step.training:
                self._plan.limits.note_gap(usage.peak, peaks[ladder.checkpointed], device.reserved())
        elif device:
            before = device.peak()
            yield
            usage.peak = peak if (peak := device.peak()) > before else 0  # Otherwise it is an earlier pass's.
        else:
            yield

    def _failure(self, reached: int, by_user: bool, has_ended: bool) -> Exception:
        """On a CPU, what the pass had `reached` is all that is known to be there."""
        planner, limits, facts, held = self._planner, self._plan.limits, self._plan.attachment.facts, self._held
        available = int(limits.of_user if by_user else limits.capacity if limits.capacity < inf else reached)
        room = min(limits.hard, available) - held - limits.to_come
        known = (reached if has_ended else available) - held
        peak = known if has_ended else max(planner.likely_peaks(self.load)[self.rung], known)
        longest = longest_that_fits(
            planner, self.load, self._shape.longest, self.rung, max(peak, CAUTION * known), room
        )
        if self.rung > self._wanted:
            wanted = planner.ladder.saves(self._wanted).offloaded * self._pinned_by_a_layer
            return lacks_host_ram(facts, self._shape, wanted, pinnable_bytes() + self._plan.pinned_bytes, longest)
        needed = f"about {held + peak:,.0f}" if held + peak > max(available, reached) else f"more than {available:,}"
        shortage = Shortage(
            f"{reached:,}" if has_ended else needed,
            f"`smartpad.memory_limit` allows {available:,}" if by_user else f"{available:,} are available",
            longest,
        )
        return does_not_fit(facts, self._shape, self.saves if self._step.training else None, shortage)

    def _tell(self) -> None:
        self._plan.has_told = True
        layers, bound = f"{self.saves.kept} of {self._planner.ladder.layers} layers", self._held + self.choice.peak
        self._plan.attachment.run.log.debug(
            f"memory: a pass of {self.load.positions:,} positions keeps the activations of {layers}, and takes up to "
            f"{bound / 1e9:.3g} of {self._plan.limits.hard / 1e9:.3g} GB. Each later pass chooses anew."
        )
