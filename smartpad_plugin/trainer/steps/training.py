"""Runs an optimizer step as passes.

`get_batch_samples` hands over all micro-batches of one step. The trainer's loop keeps them, so its callbacks, step
counts and resuming stay as they are. It then calls `training_step` for each: every call but the last does nothing,
and the last plans and runs all passes of the step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from ...models.objective import Pairs
from ...step.exchange import all_reduce_max, exchange_group, gather_samples
from ...step.layout import PassPlan
from ...step.passes import Pass
from ...step.samples import Samples
from .. import bridge
from ..attachment import Attachment
from .alignment import Align, as_the_host
from .pass_builder import PassBuilder
from .probe_cache import ProbeCache

Train = Callable[[Pass | None, Any], torch.Tensor]
"""The trainer's own `training_step`. It gets the inputs of a pass, or None and a micro-batch of the host's."""


class _HookActed(Exception):
    """A hook that had only looked so far has acted on a pass. The step starts again on the host's rows."""


@dataclass
class _Step:
    """What the trainer's loop has drawn, and how far it has come."""

    batches: list[Any]
    turn: int = 0
    builder: PassBuilder | None = None
    waiting: list[Any] = field(default_factory=list)
    """The micro-batches that have been put off."""


class Steps:
    def __init__(self, attachment: Attachment, probes: ProbeCache, align: Align) -> None:
        self._attachment, self._trainer, self._budgeting = attachment, attachment.trainer, attachment.budgeting
        self._probes, self._align = probes, align
        self._step = _Step([])

    def draw(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batches, count = original(*args, **kwargs)
        if batches and not self._step.batches:  # The first probe then comes before the step's callbacks.
            self._probes.for_rows(self._trainer.model_wrapped, batches, training=True)
        self._step = _Step(list(batches))
        return batches, count

    def train(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        attachment, step = self._attachment, self._step
        expected = step.turn < len(step.batches) and inputs is step.batches[step.turn]
        if expected and (not step.turn or (step.builder and not step.waiting)):
            attachment.review(model, training=True)
            step.builder = self._probes.for_rows(model, step.batches[step.turn :], training=True)
        builder = self._probes.for_packs(model, training=True) if attachment.isolates_packs else step.builder
        count = args[0] if args else kwargs.get("num_items_in_batch")

        def train(each: Pass | None, given: Any) -> torch.Tensor:
            if builder and isinstance(builder.objective, Pairs) and builder.objective.skips:
                bridge.count_withheld(self._trainer, each.withheld_tokens if each else 0)
            aligned = partial(self._align, each, original)
            if each is None:
                return attachment.counter.count_batch(aligned, model, as_the_host(attachment, given), *args, **kwargs)
            return aligned(model, given, *args, **kwargs)

        with attachment.changes.own_hooks():
            if not expected:  # Such as a callback's own batch. It runs as it is, and ends the step if it is to sync.
                rest, step.waiting = (
                    (step.waiting, []) if self._trainer.accelerator.sync_gradients else ([], step.waiting)
                )
                alone = partial(self._train_in_place, train, builder if attachment.isolates_packs else None, count)
                return self._in_turn(model, [*rest, inputs], alone) if rest else alone(inputs)
            step.turn += 1
            if not (builder and builder.decision.moves_samples and len(step.waiting) == step.turn - 1):
                return self._train_in_place(train, builder, count, inputs)
            step.waiting.append(inputs)
            if step.turn < len(step.batches):
                return torch.zeros((), device=self._trainer.args.device)
            step.waiting = []
            return self._train_step(train, model, builder, count, step.batches)

    @cached_property
    def _traders(self) -> Any:
        return exchange_group()

    def _plan(self, builder: PassBuilder, drawn: Samples | None, merges: bool) -> tuple[Samples, list[PassPlan]] | None:
        """This rank's samples and passes, or None to keep the micro-batches. Collective."""
        args, pool, rank = self._trainer.args, builder.pool(drawn), 0
        drawn, most_rows = pool or drawn, 2 * args.gradient_accumulation_steps * args.train_batch_size
        if pool is None and bridge.is_data_parallel(self._trainer):
            traded = gather_samples(drawn, most_rows, builder.objective.weighs_labels, self._traders, args.device)
            if traded and drawn:
                pool, rank = replace(traded, sizes=drawn.sizes), dist.get_rank(self._traders)
        limits = builder.limits(drawn, self._budgeting.for_training) if merges else None
        if drawn is None:
            return None
        own, planned = builder.plan(pool or drawn, limits, rank)
        if pool is None:
            return None if builder.gains_nothing(drawn, planned) else (drawn, planned)
        return pool.chosen(own, pool.sizes), planned

    def _train_in_place(self, train: Train, builder: PassBuilder | None, count: Any, batch: Any) -> torch.Tensor:
        if builder is None or (only := builder.in_place(batch, count)) is None:
            return train(None, batch)
        loss = builder.run(only, partial(train, only)).output
        self._attachment.counter.add_passes([only])
        return loss

    def _train_step(self, train: Train, model: Any, builder: PassBuilder, count: Any, batches: list[Any]) -> Any:
        """Until the optimizer steps, a step that runs out of memory can start again with smaller passes."""
        alone = bridge.can_redo_step(self._trainer)
        # A stream that ends within a step leaves its gradients to the next one, where a redo would drop them.
        merges = builder.decision.merges and (self._trainer.accelerator.sync_gradients or not alone)
        drawn = builder.take(batches, [count] * len(batches))
        if (plan := self._plan(builder, drawn, merges)) is None:
            # They too run in the last call, so that all ranks' collectives come in one order.
            return self._in_turn(model, batches, partial(self._train_in_place, train, builder, count))
        while plan:
            passes = builder.build(*plan, count)
            try:
                return self._train_passes(train, model, builder, passes, len(batches))
            except _HookActed:
                model.zero_grad()
                self._attachment.review(model, training=True)
                break
            except Exception as error:
                if not (merges and alone and _is_out_of_memory(error)):
                    raise
            # Outside the handler, whose traceback holds the pass's tensors.
            model.zero_grad()
            clear_device_cache(garbage_collection=True)
            size = max(each.size for each in passes)
            self._attachment.run.log.warning(
                f"a pass of {size:,} positions ran out of memory. The step starts again, and passes stay smaller."
            )
            self._budgeting.ran_out(size)
            plan = self._plan(builder, drawn, merges)
            plan = plan if plan and max(each.size(builder.objective.rows) for each in plan[1]) < size else None
        return self._in_turn(model, batches, partial(train, None))

    def _train_passes(self, train: Train, model: Any, builder: PassBuilder, passes: list[Pass], batches: int) -> Any:
        def train_pass(each: Pass) -> Any:
            with bridge.changing_loss(self._trainer, scale=builder.objective.scale(each)):
                results.append(builder.run(each, partial(train, each)))
            return results[-1].output

        trainer, hooks = self._trainer, self._attachment.changes.hooks
        known = len(hooks.acting)
        # DeepSpeed steps its optimizer within the last backward pass.
        redoes = (
            self._attachment.ruling.has_hooks
            and trainer.accelerator.sync_gradients
            and not trainer.is_deepspeed_enabled
        )
        answers = isinstance(builder.objective, Pairs) and builder.objective.reads == "answer"
        metrics = bridge.averaging_metrics(self._trainer, "train", [each.weight for each in passes], batches)
        with metrics, self._budgeting.measuring(passes, answers) as results:
            loss = self._in_turn(model, passes, train_pass)
            if redoes and all_reduce_max(trainer.args.device, [len(hooks.acting) > known])[0]:
                raise _HookActed
        self._attachment.counter.add_passes(passes)
        return loss

    def _in_turn(self, model: Any, parts: Sequence[Any], train: Callable[[Any], torch.Tensor]) -> torch.Tensor:
        losses = []
        for index, part in enumerate(parts, start=1):
            with bridge.accumulating(self._trainer, model, last=index == len(parts)):
                losses.append(train(part).float())
        return torch.stack(losses).sum()


def _is_out_of_memory(error: Exception) -> bool:
    """cuBLAS and the CPU's allocator raise errors of their own."""
    known = isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)
    return bool(known or "ALLOC_FAILED" in str(error))
