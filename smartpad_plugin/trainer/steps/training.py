"""Runs an optimizer step as passes.

`get_batch_samples` hands over all micro-batches of one step. The trainer's loop keeps them, so its callbacks, step
counts and resuming stay as they are. It then calls `training_step` for each: every call but the last does nothing,
and the last plans and runs all passes of the step.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils.memory import clear_device_cache
from transformers import TrainerCallback

from ...device.memory import is_out_of_memory
from ...step.exchange import all_reduce_max, exchange_group, gather_samples
from ...step.passes import Pass
from ...step.samples import Samples
from .. import bridge
from ..attachment import Attachment
from .alignment import aligned, as_the_host
from .gradients import EarlierGradients
from .late_sync import LateSync, without_collectives
from .pass_builder import Fitted, PassBuilder
from .probe_cache import ProbeCache
from .within import WithinCalls, tell_saving

Train = Callable[[Pass | None, Any], torch.Tensor]
"""The trainer's own `training_step`. It gets the inputs of a pass, or None and a micro-batch of the host's."""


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
        self._attachment, self._trainer, self._budgeting = attachment, attachment.trainer, attachment.budgeting
        self._probes, self._step, self._has_stepped = probes, _Step([]), False

    def draw(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batches, count = original(*args, **kwargs)
        if batches and not self._step.batches:  # The first probe then comes before the step's callbacks.
            self._builder(self._trainer.model_wrapped, batches)
        self._step = _Step(list(batches)) if bridge.is_called_by_the_loop() else self._step
        return batches, count

    def train(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        attachment, step = self._attachment, self._step
        expected = step.turn < len(step.batches) and inputs is step.batches[step.turn]
        if expected and (step.turn == 0 or (step.builder and not step.defers)):
            attachment.review(training=True)
            step.builder = self._builder(model, step.batches[step.turn :])
            step.within = self._probes.within
            step.defers = step.turn == 0 and step.builder is not None and step.builder.decision.moves_samples
        if expected and step.turn == 0:
            attachment.memory.begin(training=True, can_redo=False, batches=step.batches)
            if not self._has_stepped:
                tell_saving(attachment, step.batches)
            self._has_stepped = True
        if not expected and self._trainer.accelerator.sync_gradients:  # DeepSpeed steps within this call.
            self.on_pre_optimizer_step()
        within = step.within.training(step.turn == 0) if expected and step.within else nullcontext()
        drawn = (each["input_ids"].shape for each in step.batches)  # A wrapper may hand on a copy without positions.
        packed = attachment.isolates_packs and ("position_ids" in inputs or inputs["input_ids"].shape in drawn)
        builder = step.builder if expected else self._builder(model, [inputs]) if packed else None
        count = args[0] if args else kwargs.get("num_items_in_batch")

        def train(each: Pass | None, given: Any) -> torch.Tensor:
            if step.builder and step.builder.objective.reads != "row":
                bridge.count_withheld(self._trainer, each.withheld_tokens if each else 0)
            step_on = partial(aligned, attachment, each, original)
            with attachment.memory.training(each) if expected else nullcontext():
                if each:
                    return step_on(model, given, *args, **kwargs)
                with within:
                    return attachment.counter.count_batch(
                        step_on, model, as_the_host(attachment, given), *args, **kwargs
                    )

        step.turn += expected
        in_place = partial(self._train_in_place, train, builder, count)
        if builder or step.builder:  # The trainer would do so within the pass, where hub kernels then replace a patch.
            bridge.set_training_mode(model)
        with attachment.changes.own_hooks(), nullcontext() if expected else without_collectives(model):
            if not (step.builder and step.defers):
                return in_place(inputs)
            if expected and step.turn < len(step.batches):
                return torch.zeros((), device=self._trainer.args.device)
            # Such as a callback's own batch. If it ends the step, what was put off runs first.
            if not (expected or self._trainer.accelerator.sync_gradients):
                return in_place(inputs)
            step.defers = False
            if not expected:
                return self._in_turn(model, [*step.batches[: step.turn], inputs], in_place)
            return self._train_step(train, model, step.builder, count)

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Other code may have skipped or replaced the step's last micro-batch, whose backward pass would check this."""
        if self._step.within:
            self._step.within.watch.wait_and_check()

    def _builder(self, model: Any, batches: Sequence[Any]) -> PassBuilder | None:
        return self._probes.builder(model, batches, training=True, own_packs=self._attachment.isolates_packs)

    @cached_property
    def _traders(self) -> Any:
        return exchange_group()

    def _plan(self, builder: PassBuilder, drawn: Samples | None, allow: Callable[[int], int] | None) -> Fitted | None:
        """This rank's samples and passes, or None to keep the micro-batches. Without `allow` none merge. Collective."""
        args, pool, rank = self._trainer.args, builder.pool(drawn), 0
        drawn, most_rows = pool or drawn, 2 * args.gradient_accumulation_steps * args.train_batch_size
        if pool is None and bridge.is_data_parallel(self._trainer):
            if builder.packs:
                (most_rows,) = all_reduce_max(args.device, [drawn.lengths.size if drawn else 0])
            traded = gather_samples(drawn, most_rows, builder.objective.weighs_labels, self._traders, args.device)
            if traded and drawn:
                pool, rank = traded, dist.get_rank(self._traders)
        limits = builder.limits(drawn, allow) if allow else None
        if drawn is None:
            return None
        fitted = builder.fitted(pool or drawn, limits, rank)
        return None if pool is None and builder.gains_nothing(drawn, fitted.planned) else fitted

    def _train_in_place(self, train: Train, builder: PassBuilder | None, count: Any, batch: Any) -> torch.Tensor:
        if builder is None or (only := builder.in_place(batch, count)) is None:
            return train(None, batch)
        loss = builder.run(only, partial(train, only))
        self._attachment.counter.add_passes([only], [self._attachment.memory.recomputed], only.lent)
        return loss

    def _train_step(self, train: Train, model: Any, builder: PassBuilder, count: Any) -> torch.Tensor:
        """Until gradients are synced, a step that runs out of memory can start again with each sample alone."""
        attachment, trainer, batches = self._attachment, self._trainer, self._step.batches
        apart, has_peers = bridge.can_redo_step(trainer, attachment.facts), trainer.args.world_size > 1
        earlier = EarlierGradients(model)
        can_redo = apart and trainer.accelerator.sync_gradients and earlier.keep()
        merges = builder.decision.merges and (can_redo or has_peers or not apart)
        attachment.memory.begin(training=True, can_redo=can_redo, batches=batches)
        drawn = builder.take(batches, count)
        fitted = self._plan(builder, drawn, partial(self._budgeting.for_training, can_redo) if merges else None)
        sync = LateSync(model) if apart and has_peers else None
        samples, passes = (fitted.samples, fitted.passes) if fitted else (drawn, None)

        def attempt(passes: list[Pass] | None) -> torch.Tensor:
            if passes:
                return self._train_passes(train, model, builder, passes, sync, drawn.lent if drawn else 0)
            # They too run in the last call, so that all ranks' collectives come in one order.
            with bridge.averaging_metrics(trainer, "train", [], 0), attachment.counter.unless_it_fails():
                return self._in_turn(model, batches, partial(self._train_in_place, train, builder, count))

        with ExitStack() as stack:
            if sync:
                stack.enter_context(bridge.gathering_afterwards(trainer))
                stack.enter_context(sync.deferring())
            try:
                return attempt(passes)
            except Exception as error:
                if not (can_redo and is_out_of_memory(error)) or (sync and sync.has_begun):
                    raise
            # Outside the handler, whose traceback holds the pass's tensors.
            earlier.restore()
            clear_device_cache(garbage_collection=True)
            attachment.run.log.from_any_rank("a step ran out of memory. It starts again, and later passes take less.")
            self._budgeting.ran_out(max((each.size for each in passes or ()), default=self._budgeting.granted))
            if samples and merges:
                passes = builder.one_by_one(samples)
            elif fitted:  # Only now do they get their loads.
                passes = builder.build(fitted.samples, fitted.planned)
            return attempt(passes)

    def _train_passes(
        self, train: Train, model: Any, builder: PassBuilder, passes: list[Pass], sync: LateSync | None, lent: int
    ) -> torch.Tensor:
        memory, recomputed = self._attachment.memory, []

        def train_pass(each: Pass) -> Any:
            overlaps = sync and each is passes[-1] and sync.is_worth_overlapping and memory.is_routine(each)
            with (
                sync.syncing() if sync and overlaps else nullcontext(),
                bridge.changing_loss(self._trainer, scale=builder.objective.scale(each)),
            ):
                loss = builder.run(each, partial(train, each))
            recomputed.append(memory.recomputed)
            return loss

        weights = [each.weight for each in passes]
        with (
            bridge.averaging_metrics(self._trainer, "train", weights, len(self._step.batches)),
            self._budgeting.timing(passes),
        ):
            loss = self._in_turn(model, passes, train_pass)
        self._attachment.counter.add_passes(passes, recomputed, lent)
        return loss

    def _in_turn(self, model: Any, parts: Sequence[Any], train: Callable[[Any], torch.Tensor]) -> torch.Tensor:
        losses = []
        for index, part in enumerate(parts, start=1):
            with bridge.accumulating(self._trainer, model, last=index == len(parts)):
                losses.append(train(part).float())
        return torch.stack(losses).sum()
