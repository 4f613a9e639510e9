"""Turns a trainer's micro-batches into passes, once the probe has shown how that can be done on its model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..errors import ConfigError
from ..models.parts import models_of
from ..models.runner import Runner
from ..step.layout import Shape, StepLayout
from ..step.passes import Pass, build_pass
from ..step.samples import Samples, Unsuitable, take_packed, take_samples
from .attachment import Attachment


@dataclass(frozen=True)
class Batcher:
    attachment: Attachment
    layout: StepLayout
    runner: Runner
    read: Callable[[Sequence[Any]], Samples]
    packed: bool = False

    def take(self, batches: Sequence[Any]) -> Samples | None:
        try:
            return self.read(batches)
        except Unsuitable as reason:
            self.attachment.run.log.info(f"some batches keep the host's layout: {reason}")
            return None

    def build(self, samples: Samples, shape: Shape) -> Pass:
        return build_pass(samples, shape, self.attachment.pad_id)

    def in_place(self, batch: Any) -> Pass | None:
        """One micro-batch as one pass, or None if it is to run as it is."""
        samples = self.take([batch])
        if samples is None or (not self.packed and self.nothing_to_flatten(samples)):
            return None
        built = self.build(samples, self.layout.one_pass(samples.lengths, batch["input_ids"].numel()))
        return replace(built, inputs={**batch, **built.inputs})

    def nothing_to_flatten(self, samples: Samples) -> bool:
        unpadded = samples.lengths.sum() == len(samples.tokens["input_ids"])
        return self.attachment.run.settings.batching == "auto" and bool(unpadded)

    @contextmanager
    def running(self, each: Pass) -> Iterator[dict[str, Any]]:
        """Yield the inputs for the trainer's own code. Stay inside until the backward pass is done."""
        self.attachment.running = each
        try:
            with self.runner.running(each) as inputs:
                yield inputs
        finally:
            self.attachment.running = None


class Batchers:
    """Probes at the first batch, when ZeRO-3 or FSDP has made the model runnable, and again for a new model."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._made: dict[str, tuple[Any, Batcher | None]] = {}

    def for_rows(self, model: Any, batches: Sequence[Any]) -> Batcher | None:
        """None if the batches keep the host's layout. Collective the first time."""
        return self._once("rows", partial(self._probe_rows, model, batches))

    def for_packs(self, model: Any) -> Batcher | None:
        """Collective the first time."""
        return self._once("packs", partial(self._probe_packs, model))

    def _once(self, kind: str, make: Callable[[], Batcher | None]) -> Batcher | None:
        model = self._attachment.trainer.model
        if kind not in self._made or self._made[kind][0] is not model:
            self._made[kind] = model, make()
        return self._made[kind][1]

    def _probe_rows(self, model: Any, batches: Sequence[Any]) -> Batcher | None:
        attachment = self._attachment
        checks = attachment.checks(attachment.plan.rounding)
        rows, fields = 2 if checks.loss.unit == "pair" else 1, checks.support_of(model).token_fields
        read, decision = partial(take_samples, rows_per_sample=rows, token_fields=fields), checks.by_rule()
        try:
            read(batches)
        except Unsuitable as reason:
            decision = decision.without(str(reason))
        verdict = checks.by_probe(decision, model)
        decision = attachment.decision = verdict.decision
        for line in decision.explain():
            attachment.run.log.info(line)
        if not decision.lays_out:
            return None
        runner = Runner(models_of(attachment.trainer, model), checks.support_of, verdict.varlen)
        return Batcher(attachment, StepLayout(checks.rounding, decision.layout == "flatten"), runner, read)

    def _probe_packs(self, model: Any) -> Batcher:
        checks = self._attachment.checks(replace(self._attachment.plan.rounding, fixed=None))
        runner = Runner([model], checks.support_of, checks.for_packs(model).varlen)
        return Batcher(self._attachment, StepLayout(checks.rounding, True), runner, _read_packs, packed=True)


def _read_packs(batches: Sequence[Any]) -> Samples:
    (batch,) = batches
    if "position_ids" not in batch:
        raise ConfigError(
            "a packed batch reached the model without its `position_ids`, so its samples would attend to each "
            "other. Something after the collator removes them: mend that, or remove `smartpad.packing`."
        )
    return take_packed(batch)
