"""Reads a step's micro-batches, plans passes, and has the trainer's own `training_step` run each of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn

from ...device.memory import is_out_of_memory
from ...device.ranks import all_reduce_max
from ...passes.build import Pass
from ...samples.samples import Samples
from ...step.exchange import gather_samples
from .. import bridge
from ..attachment import Attachment
from .alignment import aligning, as_the_host
from .gradients import EarlierGradients
from .late_sync import LateSync
from .loss_wrapper import wrap_loss
from .pass_builder import Fitted, PassBuilder

Within = Callable[[], AbstractContextManager[bridge.AroundLoss]]
"""Gives the block in which the model's calls on one micro-batch are flattened."""


class PassResult(NamedTuple):
    loss: Tensor
    recomputed: float
    """The share of the layers that were computed twice."""


@dataclass(frozen=True)
class Executor:
    """Serves one call of `training_step`, whose further arguments are `args` and `kwargs`."""

    attachment: Attachment
    training_step: Callable[..., Tensor]
    model: nn.Module
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    builder: PassBuilder | None
    within: Within | None
    plans_memory: bool
    counts_withheld: bool
    """Whether the loss may get pairs without their prompts, which TRL's count of tokens would then miss."""

    def run_step(self, builder: PassBuilder, batches: Sequence[Any]) -> Tensor:
        """Until gradients are synced, a step that runs out of memory can start again with each sample alone."""
        attachment, trainer = self.attachment, self.attachment.trainer
        is_independent, has_peers = bridge.can_redo_step(trainer, attachment.facts), trainer.args.world_size > 1
        earlier = EarlierGradients(self.model)
        can_redo = is_independent and trainer.accelerator.sync_gradients and earlier.keep()
        merges = builder.strategy.uses("merge") and (can_redo or has_peers or not is_independent)
        attachment.memory.begin(training=True, can_redo=can_redo, batches=batches)

        drawn = builder.take(batches, self._count)
        fitted = self._plan(builder, drawn, partial(attachment.budgeting.for_training, can_redo) if merges else None)
        passes = fitted.passes if fitted else []
        with self._syncing_late() if is_independent and has_peers else nullcontext() as sync:
            try:
                return self._run_passes(builder, passes, batches, drawn, sync)
            except Exception as error:
                if not (can_redo and is_out_of_memory(error)) or (sync and sync.has_begun):
                    raise
            # Outside the handler, whose traceback holds the pass's tensors.
            earlier.restore()
            self._recover(passes)
            if merges and (samples := fitted.samples if fitted else drawn):
                passes = builder.one_by_one(samples)
            elif fitted:  # Only now do they get their loads.
                passes = builder.build(fitted.samples, fitted.planned)
            return self._run_passes(builder, passes, batches, drawn, sync)

    def run_in_place(self, batch: Any) -> Tensor:
        """One micro-batch, as one pass or else as it is."""
        if self.builder is None or (only := self.builder.in_place(batch, self._count)) is None:
            return self._train(None, 1, as_the_host(self.attachment, batch)).loss
        result: PassResult = self.builder.run(only, partial(self._train, only, 1))
        self.attachment.counter.add_passes([only], [result.recomputed], only.boundary_tokens)
        return result.loss

    def run_in_turn(self, batches: Sequence[Any]) -> Tensor:
        """Micro-batches that were put off, each in its place."""
        losses = []
        for number, batch in enumerate(batches, start=1):
            with bridge.accumulating(self.attachment.trainer, self.model, last=number == len(batches)):
                losses.append(self.run_in_place(batch).float())
        return torch.stack(losses).sum()

    @property
    def _count(self) -> Any:
        """The step's number of labels, if the trainer divides by it."""
        return self.args[0] if self.args else self.kwargs.get("num_items_in_batch")

    def _plan(self, builder: PassBuilder, drawn: Samples | None, allow: Callable[[int], int] | None) -> Fitted | None:
        """This rank's samples and passes, or None to keep the micro-batches. Without `allow` none merge. Collective."""
        args, pool, rank = self.attachment.trainer.args, builder.pool(drawn), 0
        drawn, most_rows = pool or drawn, 2 * args.gradient_accumulation_steps * args.train_batch_size
        if pool is None and bridge.is_data_parallel(self.attachment.trainer):
            if builder.packs:
                (most_rows,) = all_reduce_max(args.device, [drawn.lengths.size if drawn else 0])
            traded = gather_samples(
                drawn, most_rows, builder.objective.weighs_labels, self.attachment.exchange_group, args.device
            )
            if traded and drawn:
                pool, rank = traded, dist.get_rank(self.attachment.exchange_group)
        limits = builder.limits(drawn, allow) if allow else None
        if drawn is None:
            return None
        fitted = builder.fitted(pool or drawn, limits, rank)
        return None if pool is None and builder.gains_nothing(drawn, fitted.planned) else fitted

    def _run_passes(
        self,
        builder: PassBuilder,
        passes: list[Pass],
        batches: Sequence[Any],
        drawn: Samples | None,
        sync: LateSync | None,
    ) -> Tensor:
        """Without passes the micro-batches run, and only now, so that all ranks' collectives come in one order."""
        attachment, trainer = self.attachment, self.attachment.trainer
        if not passes:
            with bridge.averaging_metrics(trainer, "train", [], 0), attachment.counter.unless_it_fails():
                return self.run_in_turn(batches)
        results: list[PassResult] = []
        weights = [step_pass.weight for step_pass in passes]
        with bridge.averaging_metrics(trainer, "train", weights, len(batches)), attachment.budgeting.timing(passes):
            for number, step_pass in enumerate(passes, start=1):
                is_last, scale = number == len(passes), builder.objective.scale(step_pass)
                overlaps = sync and is_last and sync.is_worth_overlapping and attachment.memory.is_routine(step_pass)
                with (
                    bridge.accumulating(trainer, self.model, is_last),
                    sync.syncing() if sync and overlaps else nullcontext(),
                ):
                    results.append(builder.run(step_pass, partial(self._train, step_pass, scale)))
            loss = torch.stack([result.loss.float() for result in results]).sum()
        attachment.counter.add_passes(
            passes, [result.recomputed for result in results], drawn.boundary_tokens if drawn else 0
        )
        return loss

    def _train(self, step_pass: Pass | None, scale: float, inputs: Any) -> PassResult:
        """Forward and backward, on the inputs of a pass, or on a micro-batch of the host's if there is none."""
        attachment, trainer = self.attachment, self.attachment.trainer
        if self.counts_withheld:
            bridge.count_withheld(trainer, step_pass.withheld_tokens if step_pass else 0)
        with ExitStack() as stack:
            keep_layers = stack.enter_context(attachment.memory.training(step_pass)) if self.plans_memory else None
            flatten_calls = stack.enter_context(self.within()) if self.within and step_pass is None else None
            stack.enter_context(wrap_loss(trainer, [flatten_calls, keep_layers], scale))
            if step_pass is None:
                stack.enter_context(attachment.counter.counting_batch(inputs))
            stack.enter_context(aligning(attachment, step_pass))
            loss = self.training_step(self.model, inputs, *self.args, **self.kwargs)
        return PassResult(loss, attachment.memory.recomputed)

    @contextmanager
    def _syncing_late(self) -> Iterator[LateSync]:
        """No rank waits for another within the block, so each can start its step again alone."""
        sync = LateSync(self.model)
        with bridge.gathering_afterwards(self.attachment.trainer), sync.deferring():
            yield sync

    def _recover(self, passes: Sequence[Pass]) -> None:
        """After these passes ran out of memory."""
        budgeting = self.attachment.budgeting
        clear_device_cache(garbage_collection=True)
        self.attachment.run.log.from_any_rank("a step ran out of memory. It starts again, and later passes take less.")
        budgeting.ran_out(max((step_pass.size for step_pass in passes), default=budgeting.granted))
