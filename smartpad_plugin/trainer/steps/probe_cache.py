"""Probes a trainer's model, and makes the builder that the probe allows."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ...device.ranks import all_reduce_max, from_every_rank
from ...hooktypes import ModelSupport
from ...models.attention.ulysses import start_deepspeed
from ...models.loss.objective import Reader
from ...models.parts import is_sharded, models_of, text_config
from ...passes.shards import SequenceGroup
from ...planning.explain import explain_strategy
from ...planning.packing import attend_to_each_other
from ...planning.reach import scales_with_rows, unprobed
from ...planning.strategy import BATCHING, FLATTENING, OWN_PASSES, Strategy
from ...probe.findings import Findings
from ...probe.probe import Checks
from ...samples.fetch import fetch
from ...samples.media import Blanks
from ...samples.media_reader import MultimodalReader
from ...samples.packs import Form, PackReader, forms_of, with_dense_mask_read
from ...samples.rows import take_samples
from ...samples.samples import OddRows, Samples, Unsuitable
from ...samples.sides import has_sides
from ...step.plan import layout_of
from ..attachment import Attachment
from ..lengths import sizes_for_compiler
from .pass_builder import PassBuilder
from .rehearsal import reading_of, rehearse_batch, rehearsing
from .within import WithinCalls

_BY_PLUGIN = "a plugin's `boundaries` serve one row at a time"
_TAKES_BOUNDS = "FlashAttention on one row, or a collator that gives no mask,"
_WITHOUT_CACHE = "`use_cache: false`, or under FlashAttention one row in a micro-batch,"


class _Made(NamedTuple):
    strategy: Strategy
    builder: PassBuilder | None
    training: bool = False
    has_met_media: bool = False
    reusable: bool = True  # False if it is only for the batches that the probe was given.
    within: WithinCalls | None = None
    apart: tuple[dict[Form, bool | str], ...] = ()
    """As `PackReader.apart`, for evaluation and for training. A model that uses its cache finds no bounds in a pack."""


class ProbeCache:
    """Probes at the first batch, when ZeRO-3 or FSDP has made the model runnable, and again for each new ruling."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._made: dict[Any, _Made] = {}
        self._within: dict[Any, WithinCalls] = {}
        self.within: WithinCalls | None = None
        """What serves the batches that `builder` was last asked about, if it gave none."""
        self._state: Any = None
        self._told_seconds = 0.0
        self._group: SequenceGroup | None = None

    def builder(
        self, model: Any, batches: Sequence[Any], training: bool, own_packs: bool = False
    ) -> PassBuilder | None:
        """None if the batches keep the host's layout. Collective until it has met an image, and for a host's packs."""
        key = own_packs, self._attachment.probe_key
        made = self._once(key, partial(self._probe_rows, model, batches, own_packs), training)
        if made.builder and made.builder.packs:
            made = self._probe_packs(model, batches, made, made.builder, training)
        else:
            made = self._probe_media(model, batches, made)
        made = made._replace(strategy=made.within.strategy) if made.within else made
        self._made[key], self.within = made, made.within if made.strategy.uses("call") else None
        if made.strategy is not self._attachment.strategy and (
            training or not self._attachment.trainer.state.global_step
        ):
            self._announce(made.strategy)
        builder = made.builder
        if builder is None or builder.packs is None or own_packs:
            return builder
        return replace(builder, packs=replace(builder.packs, apart=made.apart[training]))

    def _once(self, key: Any, make: Callable[[Checks], _Made], training: bool) -> _Made:
        """Each `train()` has a state of its own, and is probed anew. So is what was probed for an evaluation alone."""
        trainer = self._attachment.trainer
        if self._state is not trainer.state:
            self._state, self._made, self._within = trainer.state, {}, {}
        trains, made = training or trainer.is_in_train, self._made.get(key)
        if made is None or not made.reusable or (trains and not made.training):
            made = make(self._attachment.checks(trains))._replace(training=trains, apart=({}, {}))
        return made

    def _probe_rows(self, model: Any, batches: Sequence[Any], own_packs: bool, checks: Checks) -> _Made:
        attachment, strategy = self._attachment, self._attachment.allowed.checked()
        strategy = strategy if strategy.isolates == own_packs else replace(strategy, isolates=own_packs)
        if not strategy.makes_passes:
            return self._probe_calls(model, strategy, checks)
        rows = 2 if checks.info.loss.unit == "pair" else 1
        read = _reader(rows, checks.support_of(model), is_sharded(model))
        packs = _packs(checks, model, own_packs) if strategy.packed or own_packs else None
        if packs and isinstance(read, MultimodalReader):
            read = replace(read, refusal="the packs hold images or video")
        sided, args = has_sides(batches[0]), attachment.trainer.args
        strategy, sizes = sizes_for_compiler(attachment.trainer, checks.rounding, strategy)

        def builder_of(findings: Findings) -> PassBuilder:
            decided, objective = findings.strategy, findings.objective(checks.info.loss, sided)
            layout = layout_of(decided, checks.rounding, attachment.facts, sizes, objective.full_logits)
            step = args.train_batch_size * args.gradient_accumulation_steps if decided.fixes_sizes else None
            models = checks.models(models_of(attachment.trainer, model), findings, step)
            group = self._group if decided.uses("shard") else None
            return PassBuilder(attachment, decided, layout, models, objective, read, packs, group)

        real, refusal = None, None
        try:
            real = None if strategy.only_isolates else _first_samples(read, packs, batches)
        except Unsuitable as reason:
            refusal = reason
        if refusal := next(filter(None, from_every_rank(refusal)), None):
            if isinstance(refusal, OddRows) and not own_packs:
                return _Made(strategy.without(str(refusal), *BATCHING), None, reusable=False)
            strategy = strategy.without(str(refusal), *OWN_PASSES, "skip")
            if not own_packs:
                strategy = strategy.without(str(refusal) if strategy.compiled else None, *BATCHING)
                return self._probe_calls(model, strategy.checked(), checks)._replace(reusable=False)
        findings = checks.by_probe(strategy, model)
        if real and findings.strategy.makes_passes and not findings.strategy.only_isolates:
            real = replace(real, blanks=_blanks(read, packs, batches)) if isinstance(read, MultimodalReader) else real
            with rehearsing(checks, model, real, sided, builder_of) as check:
                findings = checks.by_rehearsal(findings, check)
                if findings.strategy.uses("shard"):
                    findings = checks.when_sharded(findings, lambda _: start_deepspeed())
                if findings.strategy.uses("shard"):
                    self._group = self._group or SequenceGroup(findings.strategy.degree, attachment.trainer.args.device)
                    findings = checks.when_sharded(findings, partial(check, sharded=True))
        if findings.strategy.fixes_sizes:
            attachment.budgeting.fix(sizes[0])
            attachment.run.log.info(f"the model is compiled, so passes have these sizes: {', '.join(map(str, sizes))}")
        return _Made(findings.strategy, builder_of(findings) if findings.strategy.makes_passes else None)

    def _probe_calls(self, model: Any, strategy: Strategy, checks: Checks) -> _Made:
        attachment, key = self._attachment, (self._attachment.probe_key, checks.training)
        strategy = strategy.without(_BY_PLUGIN if checks.support_of(model).boundaries else None, "call")
        if not strategy.uses("call"):
            return _Made(strategy, None)
        if key not in self._within:
            firm = replace(checks.rounding, multiple=checks.rounding.kernel_multiple)
            layout = replace(layout_of(strategy, firm, attachment.facts, (), True), flatten=True)
            self._within[key] = WithinCalls(attachment, *checks.for_calls(strategy, model, layout))
        return _Made(self._within[key].strategy, None, within=self._within[key])

    def _probe_media(self, model: Any, batches: Sequence[Any], made: _Made) -> _Made:
        """The probe's samples have no images, so the first real ones are tried. Until then only text is taken."""
        attachment, builder = self._attachment, made.builder
        if made.has_met_media or builder is None or not isinstance(reader := builder.reader, MultimodalReader):
            return made
        last = max((turn for turn, holds in enumerate(reader.holding_media(fetch(batches)[0])) if holds), default=-1)
        # Ranks that share weights run the batches of one turn together, as they would without smartpad.
        (turn,) = all_reduce_max(attachment.trainer.args.device, [last])
        reader = replace(reader, refusal="the probe has not seen an image yet" if turn < 0 else None)
        builder = replace(builder, reader=reader)
        if turn < 0:
            return made._replace(builder=builder)
        if reason := rehearse_batch(attachment.checks(made.training), model, builder, batches[: turn + 1][-1]):
            builder = replace(builder, reader=replace(reader, refusal=f"with images or video, {reason}"))
        return made._replace(builder=builder, has_met_media=True)

    def _probe_packs(
        self, model: Any, batches: Sequence[Any], made: _Made, builder: PassBuilder, training: bool
    ) -> _Made:
        """Each form of a host's packs is tried when any rank first draws one."""
        known, attachment = made.apart[training], self._attachment
        if made.strategy.isolates or not made.strategy.lays_out:
            return made
        new = {form for form in forms_of(batches) if form and form not in known}
        if not all_reduce_max(attachment.trainer.args.device, [len(new)])[0]:
            return made
        for form in sorted(set().union(*from_every_rank(new)), key=repr):
            known[form] = reading_of(attachment.checks(training), model, builder, form)
        joined = next((form for form, apart in known.items() if apart is False), None)
        if training and joined and not (attachment.facts.isolation_hint or attachment.plan.packing):
            attachment.run.log.info(attend_to_each_other(_TAKES_BOUNDS if joined.mask_type else _WITHOUT_CACHE))
        reasons = [each for each in known.values() if isinstance(each, str)]
        if training and len(reasons) == len(known):
            strategy = made.strategy.without(reasons[0], *FLATTENING).checked()
            whole = replace(
                builder, strategy=strategy, layout=replace(builder.layout, flatten=False, shares=False), group=None
            )
            return made._replace(strategy=strategy, builder=whole if strategy.makes_passes else None)
        return made

    def _announce(self, strategy: Strategy) -> None:
        self._attachment.strategy, run = strategy, self._attachment.run
        seconds, self._told_seconds = run.probe_seconds - self._told_seconds, run.probe_seconds
        if seconds > 0:
            run.log.info(f"the probe took {seconds:.1f} s")
        self._attachment.tell_verdict()
        for line in explain_strategy(strategy):
            run.log.info(line)
        for line in strategy.warnings():
            run.log.warning(line)


def _reader(rows: int, support: ModelSupport, sharded: bool) -> Reader:
    take = partial(take_samples, rows_per_sample=rows, token_fields=support.token_fields)
    media = support.media
    return MultimodalReader(take, media, support.positions, support.both_ways, sharded) if media else take


def _packs(checks: Checks, model: Any, own: bool) -> PackReader:
    if own:
        return PackReader(checks.pad_id)
    config, table = text_config(model).to_dict(), checks.rounding.learned_positions
    matters = table or unprobed(config, None) or scales_with_rows(config, None)
    slides = "sliding_attention" in (config.get("layer_types") or ["sliding_attention"])
    return PackReader(
        checks.pad_id, {}, checks.info.longest if matters else None, config.get("sliding_window") if slides else None
    )


def _first_samples(read: Reader, packs: PackReader | None, batches: Sequence[Any]) -> Samples:
    """As plain text, for the probe."""
    return _before_probing(read.as_text if isinstance(read, MultimodalReader) else read, packs, batches)


def _blanks(read: MultimodalReader, packs: PackReader | None, batches: Sequence[Any]) -> Blanks:
    """For the probe to run the towers on, if every rank has such inputs. Collective."""
    blanks: Blanks = {}
    with suppress(Unsuitable):
        blanks = _before_probing(read, packs, batches).blanks
    return blanks if len(set(from_every_rank(len(blanks)))) == 1 else {}


def _before_probing(read: Reader, packs: PackReader | None, batches: Sequence[Any]) -> Samples:
    if packs is None:
        return read(fetch(batches)[0])
    batches, _ = fetch(list(map(with_dense_mask_read, batches)))
    apart = None if packs.apart is None else {form: True for form in forms_of(batches) if form}
    return PackReader(packs.pad_id, apart).read(read, batches)
