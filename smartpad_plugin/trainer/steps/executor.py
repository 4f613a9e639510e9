"""Reads a step's micro-batches, plans passes, and has the trainer's own `training_step` run each of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...device.memory import free_failed_pass, is_out_of_memory
from ...device.ranks import all_reduce_max
from ...models.runner import run_pass
from ...passes.build import AnyPass, Pass
from ...samples.samples import Samples
from ...step.exchange import gather_samples
from .. import bridge
from ..attachment import Attachment
from ..counter import Tally
from ..memory.following import follow_training, usage_of_host
from .alignment import aligning
from .fusing import Fusing
from .gradients import EarlierGradients
from .late_sync import LateSync
from .loss_wrapper import wrap_loss
from .pass_builder import Builder, PassBuilder, Step
from .within import WithinCalls


class PassResult(NamedTuple):
    loss: Tensor
    counts: Tally
    peak: int
    """In bytes, or 0 if it was not seen."""


@dataclass(frozen=True)
class Executor:
    """Serves one call of `training_step`."""

    attachment: Attachment
    model: nn.Module
    training_step: Callable[[Any], Tensor]
    """The trainer's own. It gets the inputs of a pass."""
    count: Any
    """The step's number of labels, if the trainer divides by it."""
    builder: Builder
    fusing: Fusing
    is_whole: bool
    """Whether it gets all micro-batches of a step, so that samples may move between them."""
    is_drawn: bool
    """Whether the trainer's loop has drawn them. The memory of any other batch is not planned."""
    is_first: bool
    counts_withheld: bool
    """Whether the loss may get pairs without their prompts, which TRL's count of tokens would then miss."""

    def run_step(self, batches: Sequence[Any]) -> Tensor:
        """Until gradients are synced, a step that runs out of memory can start again with each sample alone."""
        earlier = EarlierGradients(self.model)
        can_redo = self._is_independent and self.attachment.trainer.accelerator.sync_gradients and earlier.keep()
        drawn = self._read(batches, can_redo)
        step = self._plan(drawn, can_redo)
        with self._syncing_late() as sync:
            while True:
                passes = step.passes if step else [self.builder.in_place(batch, self.count) for batch in batches]
                try:
                    with self._averaging_metrics(step, len(batches)):
                        results = [
                            self._train_on(step_pass, step_pass is passes[-1], sync if step else None)
                            for step_pass in passes
                        ]
                    break
                except Exception as error:
                    may_retry = can_redo and self.attachment.memory.can_retry(training=True)
                    if not (may_retry and is_out_of_memory(error)) or (sync and sync.has_begun):
                        raise
                earlier.restore()  # Outside the handler, whose traceback holds the pass's tensors.
                step = self._plan_again(step, drawn)
        for result in results:
            self.attachment.counter.add(result.counts)
        self.attachment.counter.add({"real": -drawn.boundary_tokens if step and drawn else 0})
        losses = [result.loss for result in results]
        return losses[0] if len(losses) == 1 else torch.stack([loss.float() for loss in losses]).sum()

    @cached_property
    def _is_independent(self) -> bool:
        """Whether this rank can run the step's passes without waiting for another."""
        return self.is_whole and bridge.can_redo_step(self.attachment.trainer, self.attachment.facts)

    @property
    def _has_peers(self) -> bool:
        return bool(self.attachment.trainer.args.world_size > 1)

    def _read(self, batches: Sequence[Any], can_redo: bool) -> Samples | None:
        """None if the micro-batches keep their samples."""
        if not (self.is_whole and isinstance(self.builder, PassBuilder)):
            return None
        self.attachment.memory.begin(training=True, can_redo=can_redo, batches=batches)
        return self.builder.read(batches, self.count)

    def _plan(self, drawn: Samples | None, can_redo: bool) -> Step | None:
        """None to run each micro-batch in its place. Collective for a whole step, also on a rank without samples."""
        attachment, builder = self.attachment, self.builder
        if not (self.is_whole and isinstance(builder, PassBuilder)):
            return None
        pool, rank = builder.pool(drawn), 0
        drawn = pool or drawn
        if pool is None and bridge.is_data_parallel(attachment.trainer) and (pool := self._trade(builder, drawn)):
            rank = dist.get_rank(attachment.exchange_group)
        # A single process that could redo its steps, but not this one, risks no larger pass.
        merges = builder.strategy.uses("merge") and (can_redo or self._has_peers or not self._is_independent)
        largest = builder.largest_micro_batch(drawn) if merges else None
        if drawn is None:
            return None
        step = builder.fitted(pool or drawn, largest, rank)
        return None if pool is None and builder.gains_nothing(drawn, step.planned) else step

    def _trade(self, builder: PassBuilder, drawn: Samples | None) -> Samples | None:
        """The samples of all ranks that can even out their work with this one. Collective."""
        args = self.attachment.trainer.args
        most_rows = 2 * args.gradient_accumulation_steps * args.train_batch_size
        if builder.packs:
            (most_rows,) = all_reduce_max(args.device, [drawn.lengths.size if drawn else 0])
        weighs = builder.objective.weighs_labels
        return gather_samples(drawn, most_rows, weighs, self.attachment.exchange_group, args.device)

    def _plan_again(self, step: Step | None, drawn: Samples | None) -> Step | None:
        """With as little memory as it can take, after it has run out."""
        builder, attachment = self.builder, self.attachment
        assert isinstance(builder, PassBuilder)
        free_failed_pass()
        number, retry = attachment.trainer.state.global_step + 1, attachment.memory.steps[True].highest_rung < inf
        attachment.run.log.from_any_rank(
            f"step {number} ran out of memory{' again' * retry}. It starts again, and later passes take less."
        )
        attachment.counter.add({"retries": 1})
        attachment.memory.ran_out(True, max(step_pass.size for step_pass in step.passes) if step else 0)
        if builder.strategy.uses("merge") and (samples := step.samples if step else drawn):
            return builder.one_by_one(samples)
        return step and step._replace(passes=builder.build(step.samples, step.planned))  # Now with their loads.

    def _train_on(self, step_pass: AnyPass, is_last: bool, sync: LateSync | None) -> PassResult:
        """Forward and backward. With `sync`, the last pass may send the gradients while it runs."""
        attachment, trainer, memory = self.attachment, self.attachment.trainer, self.attachment.memory
        within = self.builder if isinstance(self.builder, WithinCalls) else None
        calls = within.calls if within else None
        if self.counts_withheld:
            bridge.count_withheld(trainer, step_pass.withheld_tokens if isinstance(step_pass, Pass) else 0)
        with ExitStack() as stack:
            stack.enter_context(bridge.accumulating(trainer, self.model, is_last))
            load = step_pass.load if isinstance(step_pass, Pass) else None
            if sync and is_last and sync.is_worth_overlapping and memory.can_sync_within(load):
                stack.enter_context(sync.syncing())
            usage = usage_of_host(memory)
            if self.is_drawn:
                usage = stack.enter_context(follow_training(memory, step_pass, calls, bool(sync and sync.has_begun)))
            flatten_calls = stack.enter_context(within.training(self.is_first)) if within else None
            stack.enter_context(self.fusing.training())
            stack.enter_context(wrap_loss(trainer, [flatten_calls, usage.around_loss], step_pass.scale))
            skips = self.builder.strategy.uses("skip") and (isinstance(step_pass, Pass) or within is not None)
            counts = stack.enter_context(attachment.counter.counting(step_pass, calls, skips))
            stack.enter_context(aligning(attachment, step_pass))
            if isinstance(step_pass, Pass):
                stack.enter_context(bridge.in_training_mode(self.model))
            loss = run_pass(step_pass, self.builder.setup, self.training_step)
        return PassResult(loss, {**counts, "recomputed": usage.recomputed * counts.get("positions", 0)}, usage.peak)

    def _averaging_metrics(self, step: Step | None, batches: int) -> AbstractContextManager[None]:
        if not self.is_whole:
            return nullcontext()
        weights = [step_pass.weight for step_pass in step.passes] if step else []
        return bridge.averaging_metrics(self.attachment.trainer, "train", weights, batches)

    @contextmanager
    def _syncing_late(self) -> Iterator[LateSync | None]:
        """No rank waits for another within the block, so each can start its step again alone."""
        if not (self._is_independent and self._has_peers):
            yield None
            return
        assert isinstance(self.model, DistributedDataParallel)
        sync = LateSync(self.model)
        with bridge.gathering_afterwards(self.attachment.trainer), sync.deferring():
            yield sync
