"""Runs an optimizer step as passes.

`get_batch_samples` hands over all micro-batches of one step. The trainer's loop keeps them, so its callbacks, step
counts and resuming stay as they are. It then calls `training_step` for each: every call but the last does nothing,
and the last runs all passes of the step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from ...seams import swapped
from ...step.exchange import Exchange
from ...step.layout import PassPlan
from ...step.passes import Pass
from ...step.samples import Samples
from .. import bridge
from ..attachment import Attachment
from .pass_builder import PassBuilder
from .probe_cache import ProbeCache

Train = Callable[[Any], torch.Tensor]


@dataclass
class _Step:
    builder: PassBuilder
    batches: list[Any]
    samples: Samples | None
    shapes: list[PassPlan] | None
    """None keeps the micro-batches. They too run in the last call, so that all ranks' collectives come in one order."""
    can_redo: bool
    turn: int = 0


class Steps:
    def __init__(self, attachment: Attachment, probes: ProbeCache) -> None:
        self._attachment = attachment
        self._trainer = attachment.trainer
        self._budgeting = attachment.budgeting
        self._probes = probes
        self._exchange: Exchange | None = None
        self._builder: PassBuilder | None = None
        self._step: _Step | None = None
        """None if each micro-batch runs by itself."""
        self._count: Any = None
        """The trainer's count of the step's labels."""
        self._scale = 1.0

    def draw(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batches, self._count = original(*args, **kwargs)
        model = self._trainer.model_wrapped
        builder = self._builder = self._probes.for_rows(model, batches, training=True) if batches else None
        self._step = self._plan(builder, list(batches)) if builder and self._attachment.decision.moves_samples else None
        return batches, self._count

    def train(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def train(given: Any) -> torch.Tensor:
            running = self._attachment.running
            if self._builder and self._builder.reads != "row":
                bridge.count_withheld(self._trainer, running.withheld_tokens if running else 0)
            if running is None:
                return self._attachment.counter.count_batch(original, model, given, *args, **kwargs)
            return original(model, given, *args, **kwargs)

        step, self._step = self._step, None
        if step is None or inputs is not step.batches[step.turn]:
            return self._train_in_place(train, model, inputs)
        step.turn += 1
        if step.turn == len(step.batches):
            return self._train_step(train, model, step)
        self._step = step
        return torch.zeros((), device=self._trainer.args.device)

    def weigh_pairs(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The trainer takes the mean over a pass's pairs, which may be more or fewer than a micro-batch's."""
        result = original(*args, **kwargs)
        if self._scale == 1:
            return result
        return (result[0] * self._scale, *result[1:]) if isinstance(result, tuple) else result * self._scale

    def _plan(self, builder: PassBuilder, batches: list[Any]) -> _Step:
        """Collective."""
        trainer, args = self._trainer, self._trainer.args
        if self._exchange is None and bridge.is_data_parallel(trainer):
            self._exchange = Exchange(2 * args.gradient_accumulation_steps * args.train_batch_size, args.device)
        drawn = builder.take(batches, [self._count] * len(batches))
        if samples := builder.pool(drawn):
            drawn = samples
        else:
            samples = self._exchange.share(drawn, builder.weighs_labels, builder.trie_of) if self._exchange else drawn
        alone = bridge.can_redo_step(trainer)
        # A stream that ends within a step leaves its gradients to the next one, where a redo would drop them.
        merges = self._attachment.decision.merges and (trainer.accelerator.sync_gradients or not alone)
        shapes = builder.merge(drawn, samples, self._budgeting.for_training) if merges else None
        if samples is not None:
            shapes = shapes or builder.layout_of(samples).as_many_as_drawn(samples.lengths, samples.sizes)
            unchanged = samples is drawn and [len(shape.samples) for shape in shapes] == samples.sizes
            shapes = None if unchanged and not samples.pooled and builder.nothing_to_flatten(samples) else shapes
        return _Step(builder, batches, samples, shapes, can_redo=merges and alone)

    def _train_in_place(self, train: Train, model: Any, batch: Any) -> torch.Tensor:
        builder = self._probes.for_packs(model) if self._attachment.isolates_packs else self._builder
        if builder is None or (only := builder.in_place(batch, self._count)) is None:
            return train(batch)
        with builder.running(only) as inputs:
            loss = train(inputs)
        self._attachment.counter.add_passes([only])
        return loss

    def _train_step(self, train: Train, model: Any, step: _Step) -> torch.Tensor:
        """Until the optimizer steps, a step that runs out of memory can start again with smaller passes."""
        builder, samples, shapes = step.builder, step.samples, step.shapes
        if samples is None or shapes is None:
            return self._in_turn(model, step.batches, lambda batch: self._train_in_place(train, model, batch))
        rows = samples.lengths.shape[1]
        while True:
            try:
                return self._train_passes(train, model, step, builder.build(samples, shapes, self._count))
            except Exception as error:
                if not (step.can_redo and _is_out_of_memory(error)):
                    raise
            # Outside the handler, whose traceback holds the pass's tensors.
            model.zero_grad()
            clear_device_cache(garbage_collection=True)
            size = max(shape.size(rows) for shape in shapes)
            self._attachment.run.log.warning(
                f"a pass of {size:,} positions ran out of memory. The step starts again, and passes stay smaller."
            )
            self._budgeting.ran_out(size)
            shapes = builder.merge(samples, samples, self._budgeting.for_training)
            if shapes is None or max(shape.size(rows) for shape in shapes) >= size:
                return self._in_turn(model, step.batches, train)

    def _train_passes(self, train: Train, model: Any, step: _Step, passes: list[Pass]) -> torch.Tensor:
        def train_pass(each: Pass) -> torch.Tensor:
            with swapped(self, _scale=step.builder.scale(each)), step.builder.running(each) as inputs:
                return train(inputs)

        metrics = bridge.averaging_metrics(self._trainer, "train", [each.weight for each in passes], len(step.batches))
        with metrics, self._budgeting.measuring(passes, step.builder.reads == "answer"):
            loss = self._in_turn(model, passes, train_pass)
        self._attachment.counter.add_passes(passes)
        return loss

    def _in_turn(self, model: Any, parts: Sequence[Any], train: Train) -> torch.Tensor:
        losses = []
        for index, part in enumerate(parts, start=1):
            with bridge.accumulating(self._trainer, model, last=index == len(parts)):
                losses.append(train(part).float())
        return torch.stack(losses).sum()


def _is_out_of_memory(error: Exception) -> bool:
    """cuBLAS and the CPU's allocator raise errors of their own."""
    known = isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)
    return bool(known or "ALLOC_FAILED" in str(error))
