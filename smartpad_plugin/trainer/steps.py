"""Runs an optimizer step as passes.

`get_batch_samples` hands over all micro-batches of one step. The trainer's loop keeps them, so its callbacks, step
counts and resuming stay as they are. It then calls `training_step` for each: every call but the last does nothing,
and the last runs all passes of the step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ..step.exchange import Exchange
from ..step.passes import Pass
from ..step.samples import Samples
from . import bridge
from .attachment import Attachment
from .batcher import Batcher, Batchers

Train = Callable[[Any], torch.Tensor]


@dataclass
class _Step:
    batcher: Batcher
    batches: list[Any]
    samples: Samples
    turn: int = 0


class Steps:
    def __init__(self, attachment: Attachment, batchers: Batchers) -> None:
        self._attachment = attachment
        self._trainer = attachment.trainer
        self._batchers = batchers
        self._counter = attachment.counter
        self._step: _Step | None = None
        self._in_place: Batcher | None = None
        """For steps whose samples have to stay in their micro-batch."""
        self._exchange: Exchange | None = None

    def draw(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batches, count = original(*args, **kwargs)
        self._step = self._in_place = None
        batcher = self._batchers.for_rows(self._trainer.model_wrapped, batches) if batches else None
        if batcher and self._attachment.decision.moves_samples:
            own = batcher.take(batches)
            samples = self._share(own)
            if samples and not (samples is own and batcher.nothing_to_flatten(samples)):
                self._step = _Step(batcher, list(batches), samples)
        else:
            self._in_place = batcher
        return batches, count

    def train(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def train(given: Any) -> torch.Tensor:
            if self._attachment.running is None:
                return self._counter.count_batch(original, model, given, *args, **kwargs)
            return original(model, given, *args, **kwargs)

        step, self._step = self._step, None
        if step is None or inputs is not step.batches[step.turn]:
            return self._train_in_place(train, model, inputs)
        step.turn += 1
        if step.turn < len(step.batches):
            self._step = step
            return torch.zeros((), device=self._trainer.args.device)
        shapes = step.batcher.layout.as_many_as_drawn(step.samples.lengths, step.samples.sizes)
        return self._run(train, model, step, [step.batcher.build(step.samples, shape) for shape in shapes])

    def _train_in_place(self, train: Train, model: Any, batch: Any) -> torch.Tensor:
        packing = self._attachment.plan.packing
        packed = packing and packing.training and packing.isolated
        batcher = self._batchers.for_packs(model) if packed else self._in_place
        if batcher is None or (only := batcher.in_place(batch)) is None:
            return train(batch)
        with batcher.running(only) as inputs:
            loss = train(inputs)
        self._counter.add_passes([only])
        return loss

    def _run(self, train: Train, model: Any, step: _Step, passes: list[Pass]) -> torch.Tensor:
        losses = []
        for each in passes:
            last = each is passes[-1]
            with bridge.accumulating(self._trainer, model, last), step.batcher.running(each) as inputs:
                losses.append(train(inputs))
        self._counter.add_passes(passes)
        return torch.stack(losses).sum(dtype=torch.float32)

    def _share(self, samples: Samples | None) -> Samples | None:
        """Collective."""
        trainer, args = self._trainer, self._trainer.args
        if self._exchange is None and self._ranks_weigh_alike():
            self._exchange = Exchange(2 * args.gradient_accumulation_steps * args.train_batch_size, trainer.args.device)
        return self._exchange.share(samples) if self._exchange else samples

    def _ranks_weigh_alike(self) -> bool:
        """Whether there are other data-parallel ranks, on which a sample would have the weight that it has here."""
        trainer = self._trainer
        if trainer.args.world_size == 1 or not dist.is_initialized():
            return False
        parallelism = getattr(trainer.accelerator, "parallelism_config", None)
        shares_batches = getattr(parallelism, "non_data_parallel_size", 1) > 1 or trainer.get_tp_size() > 1
        pairs = self._attachment.loss().unit == "pair"
        return not shares_batches and (pairs or trainer.args.average_tokens_across_devices)
