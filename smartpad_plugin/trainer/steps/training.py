"""Follows the trainer's loop, and hands each optimizer step to the executor.

`get_batch_samples` hands over all micro-batches of one step. The trainer's loop keeps them, so its callbacks, step
counts and resuming stay as they are. It then calls `training_step` for each: every call but the last does nothing,
and the last plans and runs all passes of the step.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from ...patching import Method
from .. import bridge
from ..attachment import Attachment
from .executor import Executor
from .fusing import Fusing
from .late_sync import without_collectives
from .pass_builder import Builder, HostBatches, PassBuilder
from .prober import Prober
from .within import WithinCalls, tell_saving


@dataclass
class _Step:
    """What the trainer's loop has drawn, and how far it has come."""

    batches: list[Any]
    turn: int = 0
    builder: Builder | None = None
    defers: bool = False
    """Whether the micro-batches so far have been put off."""


class Steps(TrainerCallback):
    def __init__(self, attachment: Attachment, prober: Prober) -> None:
        self._attachment, self._trainer = attachment, attachment.trainer
        self._fusing = Fusing(attachment)
        self._prober, self._step, self._has_stepped = prober, _Step([]), False

    def draw(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        batches, count = original(*args, **kwargs)
        if batches and not self._step.batches:  # The first probe then comes before the step's callbacks.
            self._builder(self._trainer.model_wrapped, batches)
        self._step = _Step(list(batches)) if bridge.is_called_by_the_loop() else self._step
        return batches, count

    def train(self, original: Method, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        attachment, step, packing = self._attachment, self._step, self._attachment.plan.packing
        as_given = attachment.facts.keeps_layout or bool(packing and packing.training)
        with attachment.counter.counting_stock(attachment.facts, as_given, inputs):
            if packing:
                attachment.counter.take_cuts(inputs)
            is_drawn = step.turn < len(step.batches) and inputs is step.batches[step.turn]
            builder = self._begin_turn(model) if is_drawn else self._begin_extra_batch(model, inputs)
            is_whole = is_drawn and step.defers
            if not (batches := self._due(inputs, is_drawn)):
                return torch.zeros((), device=self._trainer.args.device)
            executor = Executor(
                attachment,
                model,
                training_step=lambda given: original(model, given, *args, **kwargs),
                count=args[0] if args else kwargs.get("num_items_in_batch"),
                builder=builder,
                fusing=self._fusing,
                is_whole=is_whole,
                is_drawn=is_drawn,
                is_first=step.turn == 1,
                counts_withheld=step.builder is not None and step.builder.setup.objective.reads != "row",
            )
            with attachment.changes.own_hooks(), nullcontext() if is_drawn else without_collectives(model):
                return executor.run_step(batches)

    def _due(self, inputs: Any, is_drawn: bool) -> list[Any]:
        """The micro-batches that run in this call of `training_step`."""
        step = self._step
        if not step.defers or not (is_drawn or self._trainer.accelerator.sync_gradients):
            return [inputs]
        if is_drawn and step.turn < len(step.batches):
            return []
        step.defers = False
        # If an extra batch ends the step, what was put off runs before it.
        return step.batches if is_drawn else [*step.batches[: step.turn], inputs]

    def _begin_turn(self, model: nn.Module) -> Builder:
        """For the micro-batch that the loop has drawn next."""
        attachment, step, is_first = self._attachment, self._step, self._step.turn == 0
        if step.builder is None or (isinstance(step.builder, PassBuilder) and not step.defers):
            attachment.review(training=True)
            self._fusing.review()
            step.builder = self._builder(model, step.batches[step.turn :])
            step.defers = is_first and isinstance(step.builder, PassBuilder) and step.builder.strategy.uses("regroup")
        if is_first:
            attachment.memory.begin(training=True, can_redo=False, batches=step.batches)
            if not self._has_stepped:
                tell_saving(attachment, step.batches)
            self._has_stepped = True
        step.turn += 1
        return step.builder

    def _begin_extra_batch(self, model: nn.Module, inputs: Any) -> Builder:
        """For one that the loop has not drawn, such as a callback's own. It runs as it is, unless it is a pack."""
        if self._trainer.accelerator.sync_gradients:  # DeepSpeed steps within this call.
            self.on_pre_optimizer_step()
        as_it_is = HostBatches(self._attachment, self._attachment.strategy)
        if not self._attachment.isolates_packs:
            return as_it_is
        # A wrapper may hand on a copy without positions.
        shapes = (batch["input_ids"].shape for batch in self._step.batches)
        is_pack = "position_ids" in inputs or inputs["input_ids"].shape in shapes
        return self._builder(model, [inputs]) if is_pack else as_it_is

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Other code may have skipped or replaced the step's last micro-batch, whose backward pass would check this."""
        if isinstance(self._step.builder, WithinCalls):
            self._step.builder.watch.wait_and_check()

    def _builder(self, model: nn.Module, batches: Sequence[Any]) -> Builder:
        return self._prober.builder(model, batches, training=True, own_packs=self._attachment.isolates_packs)
