"""Probes a trainer's model, and makes the builder that the probe allows."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ...errors import ConfigError
from ...hooktypes import ModelSupport
from ...models.parts import is_sharded, models_of
from ...models.ulysses import start_deepspeed
from ...planning.decision import Decision
from ...step.exchange import all_reduce_max
from ...step.layout import StepLayout
from ...step.media import Blanks
from ...step.media_reader import MultimodalReader
from ...step.plan import layout_of
from ...step.samples import Samples, Unsuitable, take_packed, take_samples
from ...step.shards import SequenceGroup
from ...step.sides import has_sides
from ...verify.findings import Findings
from ...verify.ranks import from_every_rank
from ..attachment import Attachment
from ..lengths import sizes_for_compiler
from .pass_builder import PassBuilder
from .rehearsal import rehearse_batch, rehearsing


class _Made(NamedTuple):
    model: Any
    training: bool
    builder: PassBuilder | None
    has_met_media: bool = False


class ProbeCache:
    """Probes at the first batch, when ZeRO-3 or FSDP has made the model runnable, and again for a new model."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._made: dict[str, _Made] = {}
        self._group: SequenceGroup | None = None

    def for_rows(self, model: Any, batches: Sequence[Any], training: bool = False) -> PassBuilder | None:
        """None if the batches keep the host's layout. Collective the first time, and until it has met an image."""
        if self._attachment.isolates_packs:
            return None
        builder = self._once("rows", partial(self._probe_rows, model, batches), training)
        if builder and isinstance(builder.reader, MultimodalReader) and not self._made["rows"].has_met_media:
            return self._probe_media(model, batches, builder, builder.reader)
        return builder

    def for_packs(self, model: Any) -> PassBuilder | None:
        """Collective the first time."""
        return self._once("packs", partial(self._probe_packs, model), training=False)

    def _once(self, kind: str, make: Callable[[bool], PassBuilder | None], training: bool) -> PassBuilder | None:
        """What was probed for an evaluation alone is probed again when training starts."""
        trainer, made = self._attachment.trainer, self._made.get(kind)
        training = training or trainer.is_in_train
        if made is None or made.model is not trainer.model or (training and not made.training):
            made = self._made[kind] = _Made(trainer.model, training, make(training))
        return made.builder

    def _probe_rows(self, model: Any, batches: Sequence[Any], training: bool) -> PassBuilder | None:
        attachment = self._attachment
        checks = attachment.checks(attachment.plan.rounding, training)
        rows = 2 if checks.loss.unit == "pair" else 1
        read, decision = _reader(rows, checks.support_of(model), is_sharded(model)), checks.by_rule()
        sided, args = has_sides(batches[0]), attachment.trainer.args
        decision, sizes = sizes_for_compiler(attachment.trainer, checks.rounding, decision)

        def builder_of(findings: Findings) -> PassBuilder:
            decided, objective = findings.decision, findings.objective(checks.loss, sided)
            layout = layout_of(decided, checks.rounding, attachment.facts.host_multiple, sizes, objective.full_logits)
            step = args.train_batch_size * args.gradient_accumulation_steps if decided.fixes_sizes else None
            models = checks.models(models_of(attachment.trainer, model), findings, step)
            group = self._group if decided.shards else None
            return PassBuilder(attachment, decided, layout, models, objective, read, group=group)

        blanks = _blanks(read, batches) if isinstance(read, MultimodalReader) else {}
        try:
            real = (
                replace(read.as_text(batches), blanks=blanks) if isinstance(read, MultimodalReader) else read(batches)
            )
        except Unsuitable as reason:
            decision = decision.without(str(reason))
        findings = checks.by_probe(decision, model)
        if findings.decision.lays_out:
            with rehearsing(checks, model, real, sided, builder_of) as check:
                findings = checks.by_rehearsal(findings, check)
                if findings.decision.shards:
                    findings = checks.when_sharded(findings, lambda _: start_deepspeed())
                if findings.decision.shards:
                    self._group = self._group or SequenceGroup(findings.decision.degree, attachment.trainer.args.device)
                    findings = checks.when_sharded(findings, partial(check, sharded=True))
        self._announce(findings.decision)
        if findings.decision.fixes_sizes:
            attachment.budgeting.fix(sizes[0])
            attachment.run.log.info(f"the model is compiled, so passes have these sizes: {', '.join(map(str, sizes))}")
        return builder_of(findings) if findings.decision.lays_out else None

    def _probe_media(
        self, model: Any, batches: Sequence[Any], builder: PassBuilder, reader: MultimodalReader
    ) -> PassBuilder:
        """Made-up samples have no images, so the first real ones are tried. Until then only text is taken."""
        attachment, made = self._attachment, self._made["rows"]
        last = max((turn for turn, holds in enumerate(reader.holding_media(batches)) if holds), default=-1)
        # Ranks that share weights run the batches of one turn together, as they would without smartpad.
        (turn,) = all_reduce_max(attachment.trainer.args.device, [last])
        if turn < 0:
            return replace(builder, reader=replace(reader, refusal="the probe has not seen an image yet"))
        checks = attachment.checks(attachment.plan.rounding, made.training)
        if reason := rehearse_batch(checks, model, builder, batches[min(turn, len(batches) - 1)]):
            builder = replace(builder, reader=replace(reader, refusal=f"with images or video, {reason}"))
        self._made["rows"] = made._replace(builder=builder, has_met_media=True)
        return builder

    def _probe_packs(self, model: Any, training: bool) -> PassBuilder:
        attachment = self._attachment
        checks = attachment.checks(replace(attachment.plan.rounding, fixed=None), training)
        findings = checks.for_packs(checks.by_rule(), model)
        if attachment.run.settings.packing:
            self._announce(findings.decision)
        layout = StepLayout(checks.rounding, True, full_logits=findings.tokens.full_logits)
        models = checks.models([model], findings)
        return PassBuilder(attachment, findings.decision, layout, models, findings.tokens, _read_packs, packed=True)

    def _announce(self, decision: Decision) -> None:
        self._attachment.decision = decision
        for line in decision.explain():
            self._attachment.run.log.info(line)
        for line in decision.warnings():
            self._attachment.run.log.warning(line)


def _reader(rows: int, support: ModelSupport, sharded: bool) -> Callable[[Sequence[Any]], Samples]:
    take = partial(take_samples, rows_per_sample=rows, token_fields=support.token_fields)
    return (
        MultimodalReader(take, support.media, support.positions, support.both_ways, sharded) if support.media else take
    )


def _blanks(read: MultimodalReader, batches: Sequence[Any]) -> Blanks:
    """For the probe to run the towers on, if every rank has such inputs. Collective."""
    blanks: Blanks = {}
    with suppress(Unsuitable):
        blanks = read(batches).blanks
    return blanks if len(set(from_every_rank(len(blanks)))) == 1 else {}


def _read_packs(batches: Sequence[Any]) -> Samples:
    (batch,) = batches
    if "position_ids" not in batch:
        raise ConfigError(
            "a packed batch reached the model without its `position_ids`, so its samples would attend to each "
            "other. Something after the collator removes them: mend that, or remove `smartpad.packing`."
        )
    return take_packed(batch)
