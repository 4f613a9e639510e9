"""Probes a trainer's model, and makes the builder that the probe allows."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ...errors import ConfigError
from ...hooktypes import ModelSupport
from ...models.objective import Reader
from ...models.parts import is_sharded, models_of
from ...models.ulysses import start_deepspeed
from ...planning.decision import Decision
from ...step.exchange import all_reduce_max
from ...step.layout import StepLayout
from ...step.media import Blanks
from ...step.media_reader import MultimodalReader
from ...step.plan import layout_of
from ...step.samples import OddRows, Samples, Unsuitable, take_packed, take_samples
from ...step.shards import SequenceGroup
from ...step.sides import has_sides
from ...verify.checks import Checks
from ...verify.findings import Findings
from ...verify.ranks import from_every_rank
from ..attachment import Attachment
from ..lengths import sizes_for_compiler
from .pass_builder import PassBuilder
from .rehearsal import rehearse_batch, rehearsing


class _Made(NamedTuple):
    decision: Decision
    builder: PassBuilder | None
    training: bool = False
    has_met_media: bool = False
    stands: bool = True  # False if it is only for the batches that the probe was given.


class ProbeCache:
    """Probes at the first batch, when ZeRO-3 or FSDP has made the model runnable, and again for each new ruling."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._made: dict[Any, _Made] = {}
        self._state: Any = None
        self._told_seconds = 0.0
        self._group: SequenceGroup | None = None

    def for_rows(self, model: Any, batches: Sequence[Any], training: bool = False) -> PassBuilder | None:
        """None if the batches keep the host's layout. Collective until it has a result, and has met an image."""
        if self._attachment.isolates_packs:
            return None
        made = self._once("rows", partial(self._probe_rows, model, batches), training)
        return self._probe_media(model, batches, made).builder

    def for_packs(self, model: Any, training: bool = False) -> PassBuilder | None:
        """Collective the first time."""
        return self._once("packs", partial(self._probe_packs, model), training).builder

    def _once(self, kind: str, make: Callable[[Checks], _Made], training: bool) -> _Made:
        """Each `train()` has a state of its own, and is probed anew. So is what was probed for an evaluation alone."""
        attachment, trainer, key = self._attachment, self._attachment.trainer, (kind, self._attachment.ruling.key)
        if self._state is not trainer.state:
            self._state, self._made = trainer.state, {}
        trains, made = training or trainer.is_in_train, self._made.get(key)
        if made is None or not made.stands or (trains and not made.training):
            made = self._made[key] = make(attachment.checks(trains))._replace(training=trains)
        if made.decision is not attachment.decision and (training or not trainer.state.global_step):
            self._announce(made.decision)
        return made

    def _probe_rows(self, model: Any, batches: Sequence[Any], checks: Checks) -> _Made:
        attachment, decision = self._attachment, self._attachment.ruling.decision.checked()
        if not decision.lays_out:
            return _Made(decision, None)
        rows = 2 if checks.loss.unit == "pair" else 1
        read = _reader(rows, checks.support_of(model), is_sharded(model))
        sided, args = has_sides(batches[0]), attachment.trainer.args
        decision, sizes = sizes_for_compiler(attachment.trainer, checks.rounding, decision)

        def builder_of(findings: Findings) -> PassBuilder:
            decided, objective = findings.decision, findings.objective(checks.loss, sided)
            layout = layout_of(decided, checks.rounding, attachment.facts.host_multiple, sizes, objective.full_logits)
            step = args.train_batch_size * args.gradient_accumulation_steps if decided.fixes_sizes else None
            models = checks.models(models_of(attachment.trainer, model), findings, step)
            group = self._group if decided.shards else None
            return PassBuilder(attachment, decided, layout, models, objective, read, group=group)

        real, refusal = None, None
        try:
            real = read.as_text(batches) if isinstance(read, MultimodalReader) else read(batches)
        except Unsuitable as reason:
            refusal = reason
        if refusal := next(filter(None, from_every_rank(refusal)), None):
            decision = decision.without(str(refusal))
            return _Made(decision if isinstance(refusal, OddRows) else decision.checked(), None, stands=False)
        findings = checks.by_probe(decision, model)
        if real and findings.decision.lays_out:
            real = replace(real, blanks=_blanks(read, batches)) if isinstance(read, MultimodalReader) else real
            with rehearsing(checks, model, real, sided, builder_of) as check:
                findings = checks.by_rehearsal(findings, check)
                if findings.decision.shards:
                    findings = checks.when_sharded(findings, lambda _: start_deepspeed())
                if findings.decision.shards:
                    self._group = self._group or SequenceGroup(findings.decision.degree, attachment.trainer.args.device)
                    findings = checks.when_sharded(findings, partial(check, sharded=True))
        if findings.decision.fixes_sizes:
            attachment.budgeting.fix(sizes[0])
            attachment.run.log.info(f"the model is compiled, so passes have these sizes: {', '.join(map(str, sizes))}")
        return _Made(findings.decision, builder_of(findings) if findings.decision.lays_out else None)

    def _probe_media(self, model: Any, batches: Sequence[Any], made: _Made) -> _Made:
        """The probe's samples have no images, so the first real ones are tried. Until then only text is taken."""
        attachment, builder = self._attachment, made.builder
        if made.has_met_media or builder is None or not isinstance(reader := builder.reader, MultimodalReader):
            return made
        last = max((turn for turn, holds in enumerate(reader.holding_media(batches)) if holds), default=-1)
        # Ranks that share weights run the batches of one turn together, as they would without smartpad.
        (turn,) = all_reduce_max(attachment.trainer.args.device, [last])
        if turn < 0:
            reader = replace(reader, refusal="the probe has not seen an image yet")
            return made._replace(builder=replace(builder, reader=reader))
        if reason := rehearse_batch(attachment.checks(made.training), model, builder, batches[: turn + 1][-1]):
            builder = replace(builder, reader=replace(reader, refusal=f"with images or video, {reason}"))
        made = self._made["rows", attachment.ruling.key] = made._replace(builder=builder, has_met_media=True)
        return made

    def _probe_packs(self, model: Any, checks: Checks) -> _Made:
        checks = replace(checks, rounding=replace(checks.rounding, fixed=None))
        findings = checks.for_packs(self._attachment.ruling.decision, model)
        layout = StepLayout(checks.rounding, True, full_logits=findings.tokens.full_logits)
        parts = layout, checks.models([model], findings), findings.tokens, _read_packs
        return _Made(findings.decision, PassBuilder(self._attachment, findings.decision, *parts, packed=True))

    def _announce(self, decision: Decision) -> None:
        self._attachment.decision, run = decision, self._attachment.run
        seconds, self._told_seconds = run.probe_seconds - self._told_seconds, run.probe_seconds
        for line in [f"the probe took {seconds:.1f} s"] * (seconds > 0) + decision.explain():
            run.log.info(line)
        for line in decision.warnings():
            run.log.warning(line)


def _reader(rows: int, support: ModelSupport, sharded: bool) -> Reader:
    take = partial(take_samples, rows_per_sample=rows, token_fields=support.token_fields)
    media = support.media
    return MultimodalReader(take, media, support.positions, support.both_ways, sharded) if media else take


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
