"""Probes a trainer's model, and makes the batcher that the probe allows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ..errors import ConfigError
from ..models.parts import models_of
from ..models.runner import Runner
from ..models.support import ModelSupport
from ..planning.decision import Decision
from ..step.layout import StepLayout
from ..step.samples import Samples, Unsuitable, take_packed, take_samples, take_text
from ..step.sides import has_sides
from ..verify.checks import Verdict
from .attachment import Attachment
from .batcher import Batcher
from .rehearsal import rehearsing


class _Made(NamedTuple):
    model: Any
    training: bool
    batcher: Batcher | None


class Batchers:
    """Probes at the first batch, when ZeRO-3 or FSDP has made the model runnable, and again for a new model."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._made: dict[str, _Made] = {}

    def for_rows(self, model: Any, batches: Sequence[Any], training: bool = False) -> Batcher | None:
        """None if the batches keep the host's layout. Collective the first time."""
        if self._attachment.isolates_packs:
            return None
        return self._once("rows", partial(self._probe_rows, model, batches), training)

    def for_packs(self, model: Any) -> Batcher | None:
        """Collective the first time."""
        return self._once("packs", partial(self._probe_packs, model), training=False)

    def _once(self, kind: str, make: Callable[[bool], Batcher | None], training: bool) -> Batcher | None:
        """What was probed for an evaluation alone is probed again when training starts."""
        trainer, made = self._attachment.trainer, self._made.get(kind)
        training = training or trainer.is_in_train
        if made is None or made.model is not trainer.model or (training and not made.training):
            made = self._made[kind] = _Made(trainer.model, training, make(training))
        return made.batcher

    def _probe_rows(self, model: Any, batches: Sequence[Any], training: bool) -> Batcher | None:
        attachment = self._attachment
        checks = attachment.checks(attachment.plan.rounding, training)
        rows = 2 if checks.loss.unit == "pair" else 1
        read, decision = _reader(rows, checks.support_of(model)), checks.by_rule()
        sided = has_sides(batches[0])

        def batcher_of(verdict: Verdict) -> Batcher:
            decided, pairs = verdict.decision, rows == 2
            cuts = pairs and decided.skips_unlabelled
            models, route = models_of(attachment.trainer, model), "answers" if cuts else verdict.route
            return Batcher(
                attachment,
                StepLayout(checks.rounding, decided.layout == "flatten", attachment.facts.host_multiple),
                Runner(models, checks.support_of, verdict.varlen, route, checks.rounding.base),
                read,
                verdict.summed,
                pairs,
                reads=checks.loss.reads if cuts else "row",
                shares=decided.shares and decided.settings.share_prefixes,
                sided=sided,
            )

        try:
            real = read(batches)
        except Unsuitable as reason:
            decision = decision.without(str(reason))
        verdict = checks.by_probe(decision, model)
        if verdict.decision.lays_out:
            with rehearsing(checks, model, real, sided, batcher_of) as check:
                verdict = checks.by_rehearsal(verdict, check)
        self._announce(verdict.decision)
        return batcher_of(verdict) if verdict.decision.lays_out else None

    def _probe_packs(self, model: Any, training: bool) -> Batcher:
        attachment = self._attachment
        checks = attachment.checks(replace(attachment.plan.rounding, fixed=None), training)
        verdict = checks.for_packs(checks.by_rule(), model)
        if attachment.run.settings.packing:
            self._announce(verdict.decision)
        runner = Runner([model], checks.support_of, verdict.varlen, verdict.route, checks.rounding.base)
        return Batcher(attachment, StepLayout(checks.rounding, True), runner, _read_packs, verdict.summed, packed=True)

    def _announce(self, decision: Decision) -> None:
        self._attachment.decision = decision
        for line in decision.explain():
            self._attachment.run.log.info(line)


def _reader(rows: int, support: ModelSupport) -> Callable[[Sequence[Any]], Samples]:
    take = partial(take_samples, rows_per_sample=rows, token_fields=support.token_fields)
    if not support.media_tokens:
        return take
    return partial(take_text, take=take, media_tokens=support.media_tokens, fields=support.image_fields)


def _read_packs(batches: Sequence[Any]) -> Samples:
    (batch,) = batches
    if "position_ids" not in batch:
        raise ConfigError(
            "a packed batch reached the model without its `position_ids`, so its samples would attend to each "
            "other. Something after the collator removes them: mend that, or remove `smartpad.packing`."
        )
    return take_packed(batch)
