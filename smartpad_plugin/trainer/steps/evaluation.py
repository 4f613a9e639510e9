"""Computes the evaluation loss in passes. Predictions keep the host's rows.

The evaluation loss is the mean of the batches' losses. So a window of batches can run as fewer passes, if each batch
then reports the window's mean. Packs differ too much in their labels for that mean, and get one over all labels.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ...data.collation.fields import IGNORE_INDEX
from ...data.packing.datasets import gives_packs
from ...device.memory import free_failed_pass, is_out_of_memory
from ...device.ranks import all_reduce_max
from ...inspection.loss import step_methods
from ...models.runner import run_pass
from ...origins import methods_of, overrides
from ...passes.build import AnyPass, Pass
from ...patching import Method, patch_attr
from ...private.of_trainers import COUNT_LABELS
from ...samples.samples import Samples
from .. import bridge
from ..attachment import Attachment
from ..memory.following import follow_evaluation
from .alignment import aligning
from .loss_wrapper import wrap_loss
from .pass_builder import Builder, HostBatches, PassBuilder
from .prober import Prober
from .within import WithinCalls

WINDOW = 32

Evaluate = Callable[[AnyPass], Any]
"""Runs a pass through the trainer's own `prediction_step`."""
Cut = Callable[[PassBuilder, Samples | None], list[Pass] | None]


@dataclass
class _Loop:
    """What the steps of one evaluation loop have in common."""

    windows: "_Windows | None" = None
    pack_sums: list[torch.Tensor] | None = None
    """For packs: the summed loss and the labels of each batch, over all ranks."""
    known: bool | None = None
    """Whether the trainer's `prediction_step` only takes the loss. None until the first batch."""


class Evaluation:
    def __init__(self, attachment: Attachment, prober: Prober) -> None:
        self._attachment, self._trainer, self._prober = attachment, attachment.trainer, prober
        self._loop = _Loop(known=False)

    def loop(self, original: Method, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if gives_packs(dataloader):
            return self._over_packs(original, dataloader, *args, **kwargs)
        # A loop of the user's may stop early, or weigh the batches, so each has to report a loss of its own.
        known = not overrides(self._trainer, "evaluation_loop")
        merges = known and self._attachment.strategy.uses("merge") and hasattr(dataloader, "end_of_dataloader")
        with patch_attr(self, _loop=_Loop(_Windows(dataloader) if merges else None)):
            try:
                return original(self._loop.windows or dataloader, *args, **kwargs)
            finally:
                self._trainer.callback_handler.eval_dataloader = dataloader

    def step(
        self, original: Method, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kw: Any
    ) -> Any:
        def evaluate(step_pass: AnyPass) -> Any:
            with aligning(self._attachment, step_pass):
                return run_pass(step_pass, builder.setup, predict)

        def predict(given: Any) -> Any:
            return original(model, given, prediction_loss_only, *args, **kw)

        if self._loop.known is None:
            self._start()
        builder = self._builder(model, inputs, prediction_loss_only)
        if (sums := self._loop.pack_sums) is None:
            return self._run(evaluate, builder, inputs)
        labels = (inputs["labels"][:, 1:] != IGNORE_INDEX).sum(1)  # Some trainers pop them.
        result = self._run(evaluate, builder, inputs)
        if result[0] is not None:
            labels = labels.to(result[0].device)
            rows = torch.stack([(result[0].float() * labels).where(labels > 0, 0), labels.float()], dim=1)
            # This leaves out the packs that accelerate repeats to fill the last batch of each rank.
            sums.append(self._trainer.accelerator.gather_for_metrics(rows).sum(0))
        return result

    def _start(self) -> None:
        """All ranks take the most cautious way through this loop. Collective."""
        self._attachment.review()
        cls: type = type(self._trainer)
        own = set(methods_of(cls, "prediction_step")) - {*step_methods(cls), COUNT_LABELS}
        found = [any(overrides(self._trainer, name) for name in own), self._loop.windows is None]
        unrecognised, unmerged = all_reduce_max(self._trainer.args.device, found)
        self._loop.known, self._loop.windows = not unrecognised, None if unmerged else self._loop.windows

    def _over_packs(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        """A batch that holds only pieces of prompts has no loss, and must not count as one of 0."""
        sums: list[torch.Tensor] = []
        # Each rank's loss is then a mean over its own labels, whichever way the trainer divides.
        with (
            patch_attr(self, _loop=_Loop(None, sums)),
            patch_attr(self._trainer.args, average_tokens_across_devices=False),
        ):
            output = original(*args, **kwargs)
        if sums:
            loss, labels = torch.stack(sums).cpu().double().sum(0)
            output.metrics[f"{kwargs.get('metric_key_prefix', 'eval')}_loss"] = float(loss / labels)
        return output

    def _run(self, evaluate: Evaluate, builder: Builder, inputs: Any) -> Any:
        memory = self._attachment.memory
        if isinstance(builder, HostBatches):
            only = builder.in_place(inputs)
            with (
                builder.evaluating(inputs) if isinstance(builder, WithinCalls) else nullcontext(),
                follow_evaluation(memory, only, was_cut=False),
            ):
                return evaluate(only)
        windows, objective = self._loop.windows, builder.objective
        if not (windows and builder.strategy.uses("merge")):
            return self._in_place(evaluate, builder, inputs)
        # Each batch has a denominator of its own, so to merge them a next-token loss needs a weight for each label.
        merges = objective.rows == 2 or objective.weighs_labels
        is_dense = getattr(inputs.get("attention_mask"), "ndim", 0) == 4  # A window of those could fill the GPU.
        windows.size, is_first = WINDOW if merges and not is_dense else 1, inputs is windows.batches[0]
        if is_first:
            memory.begin(training=False, can_redo=self._can_redo, batches=windows.batches)
        try:
            if is_first and self._needs_passes(builder, windows.batches, merges):
                windows.loss = self._mean_loss(evaluate, builder, windows.batches, _fitted)
            return self._in_place(evaluate, builder, inputs) if windows.loss is None else (windows.loss, None, None)
        except Exception as error:
            if not (is_first and self._can_redo and is_out_of_memory(error)):
                raise
        free_failed_pass()
        number = self._trainer.state.global_step
        self._attachment.run.log.warning(
            f"an evaluation ran out of memory after step {number}. It goes on in smaller passes."
        )
        self._attachment.counter.add({"retries": 1})
        memory.ran_out(training=False)
        windows.loss = self._mean_loss(evaluate, builder, windows.batches, _one_by_one)
        return self._in_place(evaluate, builder, inputs) if windows.loss is None else (windows.loss, None, None)

    @property
    def _can_redo(self) -> bool:
        """On several ranks, an evaluation's passes hold the gathers of its metrics."""
        return self._trainer.args.world_size == 1 and bridge.can_redo_step(self._trainer, self._attachment.facts)

    def _needs_passes(self, builder: PassBuilder, batches: list[Any], merges: bool) -> bool:
        """Collective."""
        if merges and (len(batches) > 1 or builder.group):
            return True
        return (merges or self._attachment.memory.has_limit) and builder.must_split(builder.read(batches))

    def _in_place(self, evaluate: Evaluate, builder: PassBuilder, inputs: Any) -> Any:
        count = bridge.count_labels(self._trainer, [inputs]) if builder.objective.summed else None
        only = builder.in_place(inputs, count)
        # Some versions of the trainer count a label on a sample's first token, which a flat row has to drop.
        with (
            wrap_loss(self._trainer, count=count if isinstance(only, Pass) else None),
            follow_evaluation(self._attachment.memory, only, was_cut=False),
        ):
            return evaluate(only)

    def _builder(self, model: nn.Module, batch: Any, loss_only: bool) -> Builder:
        attachment, packing = self._attachment, self._attachment.plan.packing
        if packing and packing.isolated and gives_packs(self._trainer.callback_handler.eval_dataloader):
            return self._prober.builder(model, [batch], training=False, own_packs=True)
        # In the few sizes of a compiled model, single batches would be mostly padding.
        if attachment.strategy.fixes_sizes or not (loss_only and self._loop.known):
            return HostBatches(attachment, attachment.strategy)
        builder = self._prober.builder(model, [batch], training=False)
        if isinstance(builder, PassBuilder) and builder.objective.rows == 1 and self._loop.pack_sums is None:
            return replace(builder, needs_labels=True)
        return builder

    def _mean_loss(self, evaluate: Evaluate, builder: PassBuilder, batches: list[Any], cut: Cut) -> torch.Tensor | None:
        """None if each batch is to run by itself. Collective."""
        trainer = self._trainer
        counts = [bridge.count_labels(trainer, [batch]) if builder.objective.summed else None for batch in batches]
        samples = builder.read(batches, own_counts=counts)
        if builder.objective.rows == 1 and not builder.objective.weighs_labels:
            return self._loss_of_parts(evaluate, cut(builder, samples), *counts)
        if (pooled := builder.pool(samples)) is None or (group := builder.group) is None:
            loss = self._summed_loss(evaluate, cut(builder, samples), len(batches))
            return None if loss is None else loss / len(batches)
        # Rank by rank, because the trainer weighs each rank's last batch by the samples that are not repeats.
        sizes = np.reshape(pooled.sizes, (group.degree, -1))
        owned = np.split(np.arange(len(pooled.lengths)), sizes.sum(axis=1).cumsum()[:-1])
        parts = [pooled.chosen(indices, own) for indices, own in zip(owned, sizes.tolist(), strict=True)]
        losses = [self._summed_loss(evaluate, cut(builder, part), len(batches)) for part in parts]
        return None if losses[0] is None else group.total(torch.stack(losses))[group.rank] / len(batches)

    def _loss_of_parts(self, evaluate: Evaluate, passes: list[Pass] | None, count: Any) -> Any:
        """Of one batch whose loss cannot weigh labels. A part is divided by the batch's count, or else by its own."""
        if passes and count is None:
            passes = [replace(step_pass, scale=step_pass.weight) for step_pass in passes]
        with wrap_loss(self._trainer, count=count):
            return self._summed_loss(evaluate, passes, 1)

    def _summed_loss(self, evaluate: Evaluate, passes: list[Pass] | None, batches: int) -> Any:
        if passes is None:
            return None
        losses = []
        with bridge.averaging_metrics(self._trainer, "eval", [step_pass.weight for step_pass in passes], batches):
            for step_pass in passes:
                with follow_evaluation(self._attachment.memory, step_pass, was_cut=True):
                    loss = evaluate(step_pass)[0].float()
                losses.append(loss * step_pass.scale if step_pass.scale else torch.zeros_like(loss))
        return torch.stack(losses).sum()


def _fitted(builder: PassBuilder, samples: Samples | None) -> list[Pass] | None:
    """Collective."""
    largest = builder.largest_micro_batch(samples)
    return builder.fitted(samples, largest, training=False).passes if samples and largest else None


def _one_by_one(builder: PassBuilder, samples: Samples | None) -> list[Pass] | None:
    return builder.one_by_one(samples).passes if samples else None


class _Windows:
    """Stands in for a loader, and reads `size` batches ahead. The last batch is always a window by itself."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.size = 1
        """Until the first batch has shown that passes can merge."""
        self.batches: list[Any] = []
        self.loss: torch.Tensor | None = None

    def __iter__(self) -> Iterator[Any]:
        window: list[Any] = []
        for batch in self._loader:
            if self._loader.end_of_dataloader:
                # While this flag is up, accelerate cuts what it gathers down to the samples of the last batch.
                with patch_attr(self._loader, end_of_dataloader=False):
                    yield from self._hand_out(window)
                window = []
            window.append(batch)
            if len(window) == self.size or self._loader.end_of_dataloader:
                yield from self._hand_out(window)
                window = []
        yield from self._hand_out(window)

    def _hand_out(self, window: list[Any]) -> Iterator[Any]:
        self.batches, self.loss = window, None
        yield from window

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True  # A stream has no length.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
