"""Probes a trainer's model, and keeps the builder of passes that the probe allows."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ...device.ranks import all_reduce_max, from_every_rank
from ...hooktypes import ModelSupport
from ...models.attention.ulysses import start_deepspeed
from ...models.calls import Calls
from ...models.loss.objective import Reader, objective_of
from ...models.parts import is_sharded, models_of, text_config, unwrap_model, uses_cache
from ...models.runner import ModelSetup
from ...passes.shards import SequenceGroup
from ...planning.explain import explain_probe
from ...planning.packing import attend_to_each_other
from ...planning.reach import scales_with_rows, sliding_window, unprobed
from ...planning.strategy import BATCHING, FLATTENING, OWN_PASSES, Strategy
from ...probe.features import probe_calls, probe_passes, rehearse
from ...probe.probe import Check, Probe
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
from .pass_builder import Builder, HostBatches, PassBuilder
from .rehearsals import reading_of, rehearse_batch, rehearsing
from .within import WithinCalls

_BY_PLUGIN = "a plugin's `boundaries` serve one row at a time"
_NO_IMAGE_YET = "the probe has not seen an image yet"
_TAKES_BOUNDS = "FlashAttention on one row, or a collator that gives no mask,"
_WITHOUT_CACHE = "`use_cache: false`, or under FlashAttention one row in a micro-batch,"


class Prober:
    """Probes at the first batch, when ZeRO-3 or FSDP has made the model runnable, and again if the run changes."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment, self._trainer = attachment, attachment.trainer
        self._group: SequenceGroup | None = None
        self._told_seconds = 0.0
        self._start_anew(None)

    def _start_anew(self, state: Any) -> None:
        """Each `train()` has a state of its own, and may have another model."""
        self._state = state
        self._builders: dict[Hashable, Builder] = {}
        self._for_calls: dict[Hashable, Builder] = {}
        self._apart: dict[Hashable, dict[Form, bool | str]] = {}

    def builder(self, model: nn.Module, batches: Sequence[Any], training: bool, own_packs: bool = False) -> Builder:
        """Collective until it has met an image, and for a host's packs."""
        attachment = self._attachment
        if self._state is not self._trainer.state:
            self._start_anew(self._trainer.state)
        # What was probed for training serves an evaluation too, but not the reverse.
        trains = training or self._trainer.is_in_train or (attachment.probe_key, own_packs, True) in self._builders
        key = attachment.probe_key, own_packs, trains
        builder = self._builders.get(key) or self._probe(key, attachment.probe(trains), model, batches, own_packs)

        if isinstance(builder, WithinCalls) and not builder.strategy.uses("call"):
            builder = HostBatches(attachment, builder.strategy)
        elif isinstance(builder, PassBuilder) and builder.packs and not own_packs:
            # A model that uses its cache finds no bounds in a pack.
            apart = self._apart.setdefault((key, training, uses_cache(model, training)), {})
            builder = replace(builder, packs=replace(builder.packs, apart=apart))
            builder = self._builders[key] = self._probe_packs(builder, apart, model, batches, training)
        elif isinstance(builder, PassBuilder) and getattr(builder.reader, "refusal", None) == _NO_IMAGE_YET:
            builder = self._builders[key] = self._probe_media(builder, model, batches, trains)
        if builder.strategy is not attachment.strategy and (training or not self._trainer.state.global_step):
            self._announce(builder.strategy)
        return builder

    def _probe(self, key: Hashable, probe: Probe, model: nn.Module, batches: Sequence[Any], own_packs: bool) -> Builder:
        """The result is kept under `key`, unless it is only for these batches."""
        strategy = replace(self._attachment.allowed.checked(), isolates=own_packs)
        if not strategy.makes_passes:
            return self._builders.setdefault(key, self._probe_calls(probe, strategy, model))
        reader = _reader(2 if strategy.pairs else 1, probe.support_of(model), is_sharded(model))
        packs = _pack_reader(probe, model, own_packs) if strategy.packed or own_packs else None
        if packs and isinstance(reader, MultimodalReader):
            reader = replace(reader, refusal="the packs hold images or video")
        strategy, sizes = sizes_for_compiler(self._trainer, probe.rounding, strategy)

        real, refusal = None, None
        try:
            real = None if strategy.only_isolates else _read_first(getattr(reader, "as_text", reader), packs, batches)
        except Unsuitable as reason:
            refusal = reason
        if refusal := next(filter(None, from_every_rank(refusal)), None):
            if isinstance(refusal, OddRows) and not own_packs:
                return HostBatches(self._attachment, strategy.without(str(refusal), *BATCHING))
            strategy = strategy.without(str(refusal), *OWN_PASSES, "skip")
            if not own_packs:
                strategy = strategy.without(str(refusal), *BATCHING) if strategy.compiled else strategy
                return self._probe_calls(probe, strategy.checked(), model)

        builder_for = partial(self._pass_builder, probe, model, reader, packs, has_sides(batches[0]), sizes)
        strategy = probe_passes(probe, strategy, model)
        if real and strategy.makes_passes and not strategy.only_isolates:
            if isinstance(reader, MultimodalReader):
                real = replace(real, blanks=_blanks(reader, packs, batches))
            with rehearsing(probe, model, real, has_sides(batches[0]), builder_for) as check:
                strategy = rehearse(strategy, partial(probe.agreed, check))
                strategy = self._probe_ulysses(probe, strategy, partial(check, sharded=True))
        if strategy.fixes_sizes:
            self._attachment.memory.fixed_budget = sizes[0]
            probe.run.log.debug(f"the model is compiled, so passes have these sizes: {', '.join(map(str, sizes))}")
        if not strategy.makes_passes:
            return self._builders.setdefault(key, HostBatches(self._attachment, strategy))
        builder = builder_for(strategy)
        if isinstance(reader, MultimodalReader) and not packs:
            builder = replace(builder, reader=replace(reader, refusal=_NO_IMAGE_YET))
        return self._builders.setdefault(key, builder)

    def _pass_builder(
        self,
        probe: Probe,
        model: nn.Module,
        reader: Reader,
        packs: PackReader | None,
        sided: bool,
        sizes: list[int],
        strategy: Strategy,
    ) -> PassBuilder:
        args, objective = self._trainer.args, objective_of(strategy, probe.info.loss, model, sided)
        setup = ModelSetup(
            {unwrap_model(own): probe.support_of(own) for own in models_of(self._trainer, model)},
            objective,
            self._trainer,
            varlen=strategy.uses("varlen"),
            state_kernels=strategy.uses("state_kernels"),
            multiple=probe.rounding.kernel_multiple,
            compiled_for=args.train_batch_size * args.gradient_accumulation_steps if strategy.fixes_sizes else None,
        )
        layout = layout_of(strategy, probe.rounding, probe.info.facts, sizes, objective.full_logits)
        group = self._group if strategy.uses("shard") else None
        return PassBuilder(self._attachment, strategy, layout, setup, reader, packs, group)

    def _probe_ulysses(self, probe: Probe, strategy: Strategy, check: Check) -> Strategy:
        if strategy.uses("shard"):
            strategy = strategy.without(probe.agreed(start_deepspeed, in_step=True), "shard").checked()
        if strategy.uses("shard"):
            self._group = self._group or SequenceGroup(strategy.degree, self._trainer.args.device)
            strategy = strategy.without(probe.agreed(check, strategy, in_step=True), "shard").checked()
        return strategy

    def _probe_calls(self, probe: Probe, strategy: Strategy, model: nn.Module) -> Builder:
        """Its result is kept by itself, since each batch that cannot be read as samples comes here."""
        strategy = strategy.without(_BY_PLUGIN if probe.support_of(model).boundaries else None, "call")
        if not strategy.uses("call"):
            return HostBatches(self._attachment, strategy)
        key, multiple = (self._attachment.probe_key, probe.training), probe.rounding.kernel_multiple
        if key not in self._for_calls:
            layout = layout_of(strategy, replace(probe.rounding, multiple=multiple), probe.info.facts, (), True)
            layout = replace(layout, flatten=True)
            strategy = probe_calls(probe, strategy, model, layout)
            supports = {unwrap_model(own): probe.support_of(own) for own in models_of(self._trainer, model)}
            calls = Calls(
                [
                    ModelSetup({own: supports[own]}, varlen=strategy.uses("varlen"), multiple=multiple)
                    for own in supports
                ],
                replace(layout, shares=strategy.uses("share") and layout.shares),
                strategy.uses("left_rows"),
                strategy.settings.read_only_hooks,
            )
            self._for_calls[key] = WithinCalls(self._attachment, strategy, calls)
        return self._for_calls[key]

    def _probe_media(self, builder: PassBuilder, model: nn.Module, batches: Sequence[Any], trains: bool) -> PassBuilder:
        """The probe's samples have no images, so the first real ones are tried. Until then only text is taken."""
        reader = builder.reader
        assert isinstance(reader, MultimodalReader)
        last = max((turn for turn, holds in enumerate(reader.holding_media(fetch(batches)[0])) if holds), default=-1)
        # Ranks that share weights run the batches of one turn together, as they would without smartpad.
        (turn,) = all_reduce_max(self._trainer.args.device, [last])
        if turn < 0:
            return builder
        builder = replace(builder, reader=replace(reader, refusal=None))
        if reason := rehearse_batch(self._attachment.probe(trains), model, builder, batches[: turn + 1][-1]):
            return replace(builder, reader=replace(reader, refusal=f"with images or video, {reason}"))
        return builder

    def _probe_packs(
        self,
        builder: PassBuilder,
        apart: dict[Form, bool | str],
        model: nn.Module,
        batches: Sequence[Any],
        training: bool,
    ) -> Builder:
        """Each form of a host's packs is tried when any rank first draws one, and is added to `apart`."""
        attachment = self._attachment
        if not builder.strategy.lays_out:
            return builder
        new = {form for form in forms_of(batches) if form and form not in apart}
        if not all_reduce_max(self._trainer.args.device, [len(new)])[0]:
            return builder
        for form in sorted(set().union(*from_every_rank(new)), key=repr):
            apart[form] = reading_of(attachment.probe(training), model, builder, form)
        joined = next((form for form in apart if apart[form] is False), None)
        if training and joined and not (attachment.facts.isolation_hint or attachment.plan.packing):
            attachment.run.log.info(attend_to_each_other(_TAKES_BOUNDS if joined.mask_type else _WITHOUT_CACHE))
        reasons = [reading for reading in apart.values() if isinstance(reading, str)]
        if not training or len(reasons) < len(apart):
            return builder
        strategy = builder.strategy.without(reasons[0], *FLATTENING).checked()
        if not strategy.makes_passes:
            return HostBatches(attachment, strategy)
        layout = replace(builder.layout, flatten=False, shares=False)
        return replace(builder, strategy=strategy, layout=layout, group=None)

    def _announce(self, strategy: Strategy) -> None:
        run = self._attachment.run
        seconds, self._told_seconds = run.probe_seconds - self._told_seconds, run.probe_seconds
        if seconds > 0:
            run.log.info(explain_probe(self._attachment.allowed, strategy, seconds))
        self._attachment.adopt(strategy)


def _reader(rows: int, support: ModelSupport, sharded: bool) -> Reader:
    take = partial(take_samples, rows_per_sample=rows, token_fields=support.token_fields)
    media = support.media
    return MultimodalReader(take, media, support.positions, support.both_ways, sharded) if media else take


def _pack_reader(probe: Probe, model: nn.Module, own: bool) -> PackReader:
    if own:
        return PackReader(probe.pad_id)
    config = text_config(model).to_dict()
    length_matters = probe.rounding.learned_positions or unprobed(config, None) or scales_with_rows(config, None)
    return PackReader(probe.pad_id, {}, probe.info.longest if length_matters else None, sliding_window(config))


def _blanks(reader: MultimodalReader, packs: PackReader | None, batches: Sequence[Any]) -> Blanks:
    """For the probe to run the towers on, if every rank has such inputs. Collective."""
    blanks: Blanks = {}
    with suppress(Unsuitable):
        blanks = _read_first(reader, packs, batches).blanks
    return blanks if len(set(from_every_rank(len(blanks)))) == 1 else {}


def _read_first(reader: Reader, packs: PackReader | None, batches: Sequence[Any]) -> Samples:
    """Before the probe has told how a pack is read."""
    if packs is None:
        return reader(fetch(batches)[0])
    batches, _ = fetch(list(map(with_dense_mask_read, batches)))
    apart = None if packs.apart is None else {form: True for form in forms_of(batches) if form}
    return PackReader(packs.pad_id, apart).read(reader, batches)
