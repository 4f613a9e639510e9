"""Exact batching on a live trainer.

`get_batch_samples` hands over all micro-batches of one optimizer step, with the loss's denominator already counted
on them. Changing only their layout there leaves samplers, streams, step counts and resuming to the host.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from ..models.flatten import Flattener
from ..step.build import Builder, MicroBatch
from ..step.exchange import Exchange
from ..step.layout import StepLayout
from ..step.samples import Samples, Unsuitable, take_samples
from ..verify.checks import decide_by_probe, decide_by_rule, models_of
from .attachment import Attachment


class Batcher:
    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._trainer = attachment.trainer
        self._run = attachment.run
        self._decided_for: Any = None
        self._rows_per_sample = 1
        self._layout: StepLayout | None = None
        self._flattener: Flattener | None = None
        self._exchange: Exchange | None = None
        self._evaluating_loss = False

    def lay_out(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batches, denominator = original(*args, **kwargs)
        if not batches:
            return batches, denominator
        self._decide(self._trainer.model_wrapped, batches)
        if self._layout is None:
            return batches, denominator
        own = self._take(batches)
        samples = self._exchange.share(own) if self._exchange else own
        if samples is None or (samples is own and self._nothing_to_gain(samples)):
            return batches, denominator
        return self._layout.arrange(samples), denominator

    def train(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._flattener is None or not isinstance(inputs, MicroBatch):
            return original(model, inputs, *args, **kwargs)
        with self._flattener.running(inputs) as flat:
            return original(model, flat, *args, **kwargs)

    def evaluate(
        self,
        original: Callable[..., Any],
        model: Any,
        inputs: Any,
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # Predictions keep the host's rows. So does a batch here, until the trainer has counted its labels.
        self._evaluating_loss = bool(prediction_loss_only) and not self._run.settings.packs_evaluation
        if self._evaluating_loss:
            self._decide(model, [inputs])
        try:
            return original(model, inputs, prediction_loss_only, *args, **kwargs)
        finally:
            self._evaluating_loss = False

    def compute_loss(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._evaluating_loss and self._layout and self._layout.flatten:
            inputs = self._flatten_in_place(self._layout, inputs)
            return self.train(original, model, inputs, *args, **kwargs)
        return original(model, inputs, *args, **kwargs)

    def _flatten_in_place(self, layout: StepLayout, batch: Any) -> Any:
        # TRL's SFTTrainer passes itself a note through the batch.
        notes = {name: value for name, value in batch.items() if name.startswith("_")}
        samples = self._take([{name: value for name, value in batch.items() if name not in notes}])
        if samples is None or self._nothing_to_gain(samples):
            return batch
        (flat,) = StepLayout(layout.builder, flatten=True, movable=False).arrange(samples)
        flat.update(notes)
        return flat

    def _take(self, batches: Sequence[Any]) -> Samples | None:
        try:
            return take_samples(batches, self._rows_per_sample)
        except Unsuitable as reason:
            self._run.log.info(f"some batches keep the host's layout: {reason}")
            return None

    def _nothing_to_gain(self, samples: Samples) -> bool:
        unpadded = samples.lengths.sum() == len(samples.tokens["input_ids"])
        return self._run.settings.batching == "auto" and bool(unpadded)

    def _decide(self, model: Any, batches: Sequence[Any]) -> None:
        """Decide before the first step, when ZeRO-3 or FSDP has made the model runnable; again for a new model."""
        trainer = self._trainer
        if self._decided_for is trainer.model:
            return
        loss = self._attachment.loss()
        self._rows_per_sample = 2 if loss.unit == "pair" else 1
        builder = Builder(self._attachment.plan.rounding, self._attachment.pad_id)
        try:
            take_samples(batches, self._rows_per_sample)
            unsuitable = None
        except Unsuitable as reason:
            unsuitable = str(reason)

        attachment = self._attachment
        decision = decide_by_rule(trainer, self._run, attachment.facts, builder.rounding, loss).without(unsuitable)
        decision, varlen = decide_by_probe(decision, trainer, model, builder, loss)
        for line in decision.explain():
            self._run.log.info(line)
        self._decided_for, attachment.decision = trainer.model, decision
        self._layout = self._flattener = self._exchange = None
        if decision.lays_out:
            self._layout = StepLayout(builder, decision.layout == "flatten", decision.moves_samples)
            self._flattener = Flattener(models_of(trainer, model), varlen)
            if decision.moves_samples and self._ranks_weigh_alike():
                rows = trainer.args.gradient_accumulation_steps * trainer.args.train_batch_size
                self._exchange = Exchange(rows * self._rows_per_sample, trainer.args.device)

    def _ranks_weigh_alike(self) -> bool:
        """Whether there are other data-parallel ranks, on which a sample would have the weight that it has here."""
        trainer = self._trainer
        if trainer.args.world_size == 1 or not dist.is_initialized():
            return False
        parallelism = getattr(trainer.accelerator, "parallelism_config", None)
        shares_batches = getattr(parallelism, "non_data_parallel_size", 1) > 1 or trainer.get_tp_size() > 1
        return not shares_batches and (self._rows_per_sample == 2 or trainer.args.average_tokens_across_devices)
