"""Follows the trainer's loop, and hands each optimizer step to the executor.

`get_batch_samples` hands over all micro-batches of one step. The trainer's loop keeps them, so its callbacks, step
counts and resuming stay as they are. It then calls `training_step` for each: every call but the last does nothing,
and the last plans and runs all passes of the step.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from .. import bridge
from ..attachment import Attachment
from .executor import Executor, Within
from .late_sync import without_collectives
from .pass_builder import PassBuilder
from .probe_cache import ProbeCache
from .within import WithinCalls, tell_saving


@dataclass
class _Step:
    """What the trainer's loop has drawn, and how far it has come."""

    batches: list[Any]
    turn: int = 0
    builder: PassBuilder | None = None
    within: WithinCalls | None = None
    defers: bool = False
    """Whether the micro-batches so far have been put off."""


class Steps(TrainerCallback):
    def __init__(self, attachment: Attachment, probes: ProbeCache) -> None:
        self._attachment, self._trainer = attachment, attachment.trainer
        self._probes, self._step, self._has_stepped = probes, _Step([]), False

    def draw(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batches, count = original(*args, **kwargs)
        if batches and not self._step.batches:  # The first probe then comes before the step's callbacks.
            self._builder(self._trainer.model_wrapped, batches)
        self._step = _Step(list(batches)) if bridge.is_called_by_the_loop() else self._step
        return batches, count

    def train(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        attachment, step, packing = self._attachment, self._step, self._attachment.plan.packing
        as_given = attachment.facts.keeps_layout or bool(packing and packing.training)
        with attachment.counter.counting_stock(attachment.facts, as_given, inputs):
            if packing:
                attachment.counter.take_cuts(inputs)
            is_drawn = step.turn < len(step.batches) and inputs is step.batches[step.turn]
            builder, within = self._begin_turn(model) if is_drawn else (self._begin_extra_batch(model, inputs), None)
            counts_withheld = step.builder is not None and step.builder.objective.reads != "row"
            executor = Executor(attachment, original, model, args, kwargs, builder, within, is_drawn, counts_withheld)
            if builder or step.builder:  # The trainer would do so within the pass, where hub kernels replace a patch.
                bridge.set_training_mode(model)
            with attachment.changes.own_hooks(), nullcontext() if is_drawn else without_collectives(model):
                if not (step.builder and step.defers):
                    return executor.run_in_place(inputs)
                if is_drawn and step.turn < len(step.batches):
                    return torch.zeros((), device=self._trainer.args.device)
                if not (is_drawn or self._trainer.accelerator.sync_gradients):
                    return executor.run_in_place(inputs)
                step.defers = False
                if is_drawn:
                    return executor.run_step(step.builder, step.batches)
                # An extra batch ends the step, so what was put off runs first.
                return executor.run_in_turn([*step.batches[: step.turn], inputs])

    def _begin_turn(self, model: Any) -> tuple[PassBuilder | None, Within | None]:
        """For the micro-batch that the loop has drawn next."""
        attachment, step, is_first = self._attachment, self._step, self._step.turn == 0
        if is_first or (step.builder and not step.defers):
            attachment.review(training=True)
            step.builder = self._builder(model, step.batches[step.turn :])
            step.within = self._probes.within
            step.defers = is_first and step.builder is not None and step.builder.strategy.uses("regroup")
        if is_first:
            attachment.memory.begin(training=True, can_redo=False, batches=step.batches)
            if not self._has_stepped:
                tell_saving(attachment, step.batches)
            self._has_stepped = True
        step.turn += 1
        return step.builder, partial(step.within.training, is_first) if step.within else None

    def _begin_extra_batch(self, model: Any, inputs: Any) -> PassBuilder | None:
        """For one that the loop has not drawn, such as a callback's own. It runs as it is, unless it is a pack."""
        if self._trainer.accelerator.sync_gradients:  # DeepSpeed steps within this call.
            self.on_pre_optimizer_step()
        if not self._attachment.isolates_packs:
            return None
        # A wrapper may hand on a copy without positions.
        shapes = (batch["input_ids"].shape for batch in self._step.batches)
        is_pack = "position_ids" in inputs or inputs["input_ids"].shape in shapes
        return self._builder(model, [inputs]) if is_pack else None

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Other code may have skipped or replaced the step's last micro-batch, whose backward pass would check this."""
        if self._step.within:
            self._step.within.watch.wait_and_check()

    def _builder(self, model: Any, batches: Sequence[Any]) -> PassBuilder | None:
        return self._probes.builder(model, batches, training=True, own_packs=self._attachment.isolates_packs)
