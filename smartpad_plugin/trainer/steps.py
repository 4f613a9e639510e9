"""Runs an optimizer step as passes.

`get_batch_samples` hands over all micro-batches of one step. The trainer's loop keeps them, so its callbacks, step
counts and resuming stay as they are. It then calls `training_step` for each: every call but the last does nothing,
and the last runs all passes of the step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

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
        """For a micro-batch that is no part of `_step`."""
        self._count: Any = None
        """The trainer's count of the step's labels."""
        self._exchange: Exchange | None = None

    def draw(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batches, count = original(*args, **kwargs)
        self._step = None
        batcher = self._batchers.for_rows(self._trainer.model_wrapped, batches) if batches else None
        self._in_place, self._count = batcher, count
        if batcher and self._attachment.decision.moves_samples:
            own = batcher.take(batches, [count] * len(batches))
            samples = self._share(batcher, own)
            if samples and not (samples is own and batcher.nothing_to_flatten(samples)):
                self._step = _Step(batcher, list(batches), samples)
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
        as_drawn = step.batcher.summed and bool((step.samples.denominators == int(self._count or 0)).all())
        return self._run(train, model, step, [step.batcher.build(step.samples, shape, as_drawn) for shape in shapes])

    def _train_in_place(self, train: Train, model: Any, batch: Any) -> torch.Tensor:
        batcher = self._batchers.for_packs(model) if self._attachment.isolates_packs else self._in_place
        if batcher is None or (only := batcher.in_place(batch, self._count)) is None:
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

    def _share(self, batcher: Batcher, samples: Samples | None) -> Samples | None:
        """Collective."""
        args = self._trainer.args
        if self._exchange is None and bridge.is_data_parallel(self._trainer):
            self._exchange = Exchange(2 * args.gradient_accumulation_steps * args.train_batch_size, args.device)
        return self._exchange.share(samples, batcher.weighs_labels) if self._exchange else samples
