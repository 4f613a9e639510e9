"""Puts smartpad's collators on a trainer, keeps them there, and tells them how much they may change."""

from dataclasses import replace
from typing import Any

from torch import nn

from ...data.collation.collator import SmartPadCollator
from ...data.collation.fields import IGNORE_INDEX, text_tokenizer
from ...data.collation.formats import BatchFormat
from ...data.randomness import same_random_state
from ...errors import ConfigError
from ...patching import Method, patch_attr
from ...planning.step_rules import choose_strategy
from ...probe.features import probe_left_padding, probe_padding
from ...probe.probe import Probe
from ..attachment import Attachment
from ..first_samples import first_samples, unknown_collator

_ATTRIBUTES = ("data_collator", "eval_data_collator")
_RELABELLED = "the pad token is EOS, which the host's collator would mask by id. Every real EOS keeps its label."
_TURNED = (
    "the tokenizer pads on the left, which shifts positions and predicts a sample's first token from padding. "
    "Training batches are padded on the right."
)


class Collators:
    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._trainer = attachment.trainer
        self._built_for = attachment.plan
        self._pairs: dict[str, tuple[Any, Any]] = {}
        """For each attribute, the host's collator and ours."""
        self._in_loaders: list[tuple[SmartPadCollator, Any, bool]] = []
        """Each of ours, the host's that it stands for, and whether it is for training."""
        self._probed = False
        self._formatted_for = attachment.sees_padding
        self._left_positions = True
        # Axolotl's context parallelism looks for the host's own collator, and may come after smartpad.
        if attachment.facts.sharding.engine != "ringmaster":
            self._refresh()

    def for_training(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        self._attachment.confirm()
        self._refresh()
        self._probed = False  # Each `train()` makes a loader, and may have another model.
        return original(*args, **kwargs)

    def for_evaluation(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        self._attachment.confirm()
        self._refresh()
        formatted = {name: self._formatted(ours, host, training=False) for name, (host, ours) in self._pairs.items()}
        with patch_attr(self._trainer, **formatted):
            return original(*args, **kwargs)

    def before_training(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        self._probe(training=True)
        return original(*args, **kwargs)

    def before_evaluating(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        # Without training, it is the evaluation loop that makes a sharded model runnable, and compares the plans.
        if trainer.args.world_size == 1 and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
            self._probe(trainer.is_in_train)
        return original(*args, **kwargs)

    def _probe(self, training: bool) -> None:
        """A loader collates nothing, and starts no worker, until its first batch is drawn. Collective."""
        attachment, model = self._attachment, self._trainer.model_wrapped
        if not self._probed:
            attachment.review(training)
            probe = attachment.probe(training)
            if attachment.allowed.uses("probe"):
                pads = not attachment.sees_padding and (probe.rounding.multiple > 1 or probe.rounding.buckets)
                if pads and (reason := probe_padding(probe, model)):
                    attachment.leave_padding(reason)
                if attachment.plan.padding_side == "left":
                    self._choose_left_positions(probe, model)
        if not self._probed or self._formatted_for != attachment.sees_padding:
            self._probed, self._formatted_for = True, attachment.sees_padding
            for ours, host, for_training in self._in_loaders:
                ours.batch_format = self._format(host, for_training)

    def _choose_left_positions(self, probe: Probe, model: nn.Module) -> None:
        """Most models count positions from 0 and need to be given them. Some count from elsewhere, by themselves."""
        if probe_left_padding(probe, model, BatchFormat("left", positions=True)):
            self._left_positions = False
            if reason := probe_left_padding(probe, model, BatchFormat("left")):
                raise ConfigError(
                    f"`smartpad.padding_side: left` would corrupt the results: {reason}. Use auto or right."
                )

    def _refresh(self) -> None:
        """Another plugin may set its own collator after smartpad has attached, and the plan may have changed."""
        attachment = self._attachment
        if not attachment.sees_padding and (reason := choose_strategy(attachment.inspect()).why_not("pad")):
            attachment.leave_padding(reason)
        hosts = {id(ours): host for host, ours in self._pairs.values()}
        for name in _ATTRIBUTES:
            collator = getattr(self._trainer, name, None)
            if collator is None or (id(collator) in hosts and self._built_for is attachment.plan):
                continue
            host = hosts.get(id(collator), collator)
            self._pairs[name] = host, self._build(host)
            setattr(self._trainer, name, self._pairs[name][1])
        self._built_for = attachment.plan

    def _build(self, host: Any) -> Any:
        attachment, wanted = self._attachment, self._format(host, training=True)
        plan = attachment.plan
        plan = replace(plan, rounding=plan.rounding.without_soft_rules()) if attachment.sees_padding else plan
        ours = attachment.run.manager.hook.smartpad_build_collator(
            collator=host, tokenizer=attachment.tokenizer, plan=plan, facts=attachment.facts
        )
        formatted = self._formatted(ours, host, training=True)
        if not isinstance(ours, SmartPadCollator):
            return formatted
        if ours.relabel:
            attachment.run.log.fixed(_RELABELLED)
        if not attachment.sees_padding and (reason := unknown_collator(host, attachment.facts.host)):
            attachment.run.log.announce(attachment.plan.leaving_padding(reason, makes_passes=True))
        if wanted.kept and (wanted.kept.multiple > 1 or wanted.side):
            self._try(formatted)
        return formatted

    def _try(self, ours: SmartPadCollator) -> None:
        """A field that cannot be padded stops the run now, and not from inside a worker."""
        if not self._attachment.plan.packing and (samples := first_samples(self._trainer)):
            with same_random_state():
                ours.learn_fields(samples)
                ours.pad(samples)

    def _formatted(self, collator: Any, host: Any, training: bool) -> Any:
        wanted = self._format(host, training)
        if not isinstance(collator, SmartPadCollator):  # A plugin's collator, which aligns by itself.
            if not (wanted.positions or wanted.side == "left"):
                return collator
            collator = SmartPadCollator(self._attachment.tokenizer, None, fallback=collator, fast=False)
        formatted = collator.with_format(wanted)
        self._in_loaders.append((formatted, host, training))
        return formatted

    def _format(self, host: Any, training: bool) -> BatchFormat:
        attachment = self._attachment
        opaque = unknown_collator(host, attachment.facts.host) is not None
        careful, required = opaque or bool(attachment.sees_padding), attachment.plan.rounding.without_soft_rules()
        batch_format = self._side(host, training, opaque)
        return replace(
            batch_format,
            at_end=batch_format.side != "left" and not attachment.sees_padding,
            opaque=opaque,
            kept=required if careful else None,
            required=required,
            pad_id=attachment.pad_id,
            is_frugal=not (training and (attachment.strategy.lays_out or attachment.run.settings.batching == "host")),
        )

    def _side(self, host: Any, training: bool, opaque: bool) -> BatchFormat:
        attachment, args = self._attachment, self._trainer.args
        sharding, side = attachment.facts.sharding, attachment.plan.padding_side
        if not training and getattr(args, "predict_with_generate", False):
            has_encoder = getattr(getattr(self._trainer.model, "config", None), "is_encoder_decoder", False)
            return BatchFormat(None if has_encoder or opaque else "left")
        if sharding.in_effect:
            # DeepSpeed's Ulysses rejects a batch whose rows are not as many as it was told.
            fills = training and sharding.engine == "deepspeed" and sharding.ulysses > 1
            return BatchFormat("right", positions=True, rows=args.per_device_train_batch_size if fills else None)
        if attachment.run.settings.padding_side != "auto":
            return BatchFormat(side, positions=side == "left" and self._left_positions)
        # A loss, a model or a collator that we do not know may rely on the side, as pooling the last position does.
        known = not (opaque or attachment.sees_padding) and attachment.info.loss.unit is not None
        pads_left = getattr(text_tokenizer(getattr(host, "tokenizer", None)), "padding_side", None) == "left"
        if not (known and pads_left and getattr(host, "label_pad_token_id", IGNORE_INDEX) == IGNORE_INDEX):
            return BatchFormat()
        if self._probed:
            attachment.run.log.fixed(_TURNED)
        return BatchFormat("right")
