"""Turns a trainer's micro-batches into passes, once the probe has shown how that can be done on its model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..errors import ConfigError
from ..models.output import WEIGHING_ROUTES
from ..models.parts import models_of
from ..models.runner import Runner
from ..planning.decision import Decision
from ..step.exchange import highest
from ..step.layout import Drawn, Shape, StepLayout
from ..step.passes import Pass, build_pass
from ..step.samples import Samples, Unsuitable, take_packed, take_samples
from .attachment import Attachment


@dataclass(frozen=True)
class Batcher:
    attachment: Attachment
    layout: StepLayout
    runner: Runner
    read: Callable[[Sequence[Any]], Samples]
    summed: bool
    """Whether the trainer's count of labels is the loss's denominator, where it has one."""
    pairs: bool = False
    packed: bool = False

    @property
    def weighs_labels(self) -> bool:
        return self.runner.route in WEIGHING_ROUTES

    @property
    def skips_unlabelled(self) -> bool:
        return self.runner.route in ("fused", "chunks")

    def take(self, batches: Sequence[Any], counts: Sequence[Any]) -> Samples | None:
        """`counts` holds the trainer's count of labels for each micro-batch, or None."""
        try:
            samples = self.read(batches)
        except Unsuitable as reason:
            self.attachment.run.log.info(f"some batches keep the host's layout: {reason}")
            return None
        if self.pairs:
            return samples
        return samples.over_labels([int(count) if self.summed and count is not None else None for count in counts])

    def merge(
        self, drawn: Samples | None, samples: Samples | None, allow: Callable[[int, int], int]
    ) -> list[Shape] | None:
        """Few passes for `samples`, which this rank has in exchange for `drawn`. Collective.

        `allow` gives the budget, from the largest micro-batch and the longest sample. Every rank gets equally many
        passes, as FSDP and ZeRO need. All get None unless their micro-batches are text of the same sizes.
        """
        on_any_rank = partial(highest, self.attachment.trainer.args.device)
        form, own, longest = 0, Drawn(0, 0), 0
        if drawn is not None:
            form, longest = hash(tuple(drawn.sizes)) >> 2 | 1, int(drawn.lengths.max())
            own = self.layout.drawn(drawn.lengths, drawn.sizes)
        most, least, largest, longest = on_any_rank([form, -form, own.largest, longest])
        if samples is None or most != -least:
            return None
        budget = -on_any_rank([-allow(largest, longest)])[0]
        return self.layout.merged(samples.lengths, samples.sizes, budget, replace(own, largest=largest), on_any_rank)

    def build(self, samples: Samples, shapes: Sequence[Shape], count: Any) -> list[Pass]:
        """`count` is the trainer's count of labels, by which the model's own loss would divide."""
        model_can = self.summed and count is not None and bool((samples.denominators == int(count)).all())
        return [self._build(samples, shape, weighted=not model_can) for shape in shapes]

    def in_place(self, batch: Any, count: Any) -> Pass | None:
        """One micro-batch as one pass, or None if it is to run as it is."""
        if (samples := self.take([batch], [count])) is None:
            return None
        flatten = self.packed or (self.layout.flatten and not self.nothing_to_flatten(samples))
        if not (flatten or self.skips_unlabelled):
            return None
        shape = replace(self.layout, flatten=flatten).one_pass(samples.lengths, batch["input_ids"].numel())
        built = self._build(samples, shape, weighted=False)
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

    def _build(self, samples: Samples, shape: Shape, weighted: bool) -> Pass:
        targets = self.skips_unlabelled or (self.weighs_labels and weighted)
        return build_pass(samples, shape, self.attachment.pad_id, self.layout.rounding.base if targets else None)


class Batchers:
    """Probes at the first batch, when ZeRO-3 or FSDP has made the model runnable, and again for a new model."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._made: dict[str, tuple[Any, Batcher | None]] = {}

    def for_rows(self, model: Any, batches: Sequence[Any]) -> Batcher | None:
        """None if the batches keep the host's layout. Collective the first time."""
        if self._attachment.isolates_packs:
            return None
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
        decision = verdict.decision
        self._announce(decision)
        if not decision.lays_out:
            return None
        runner = Runner(models_of(attachment.trainer, model), checks.support_of, verdict.varlen, verdict.route)
        layout = StepLayout(checks.rounding, decision.layout == "flatten", attachment.facts.host_multiple)
        return Batcher(attachment, layout, runner, read, verdict.summed, pairs=rows == 2)

    def _probe_packs(self, model: Any) -> Batcher:
        attachment = self._attachment
        checks = attachment.checks(replace(attachment.plan.rounding, fixed=None))
        verdict = checks.for_packs(checks.by_rule(), model)
        if attachment.run.settings.packing:
            self._announce(verdict.decision)
        runner = Runner([model], checks.support_of, verdict.varlen, verdict.route)
        return Batcher(attachment, StepLayout(checks.rounding, True), runner, _read_packs, verdict.summed, packed=True)

    def _announce(self, decision: Decision) -> None:
        self._attachment.decision = decision
        for line in decision.explain():
            self._attachment.run.log.info(line)


def _read_packs(batches: Sequence[Any]) -> Samples:
    (batch,) = batches
    if "position_ids" not in batch:
        raise ConfigError(
            "a packed batch reached the model without its `position_ids`, so its samples would attend to each "
            "other. Something after the collator removes them: mend that, or remove `smartpad.packing`."
        )
    return take_packed(batch)
