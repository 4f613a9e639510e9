"""Puts smartpad's collators on a trainer, and keeps them there."""

from collections.abc import Callable
from typing import Any

from ..data.collation.collator import SmartPadCollator
from ..data.collation.formats import BatchFormat
from ..seams import swapped
from .attachment import Attachment

_ATTRIBUTES = ("data_collator", "eval_data_collator")
_RELABELLED = "the pad token is EOS, which the host's collator would mask by id. Every real EOS keeps its label."


class Collators:
    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._trainer = attachment.trainer
        self._built_for = attachment.plan
        self._pairs: dict[str, tuple[Any, Any]] = {}
        """For each attribute, the host's collator and ours."""
        # Axolotl's context parallelism looks for the host's own collator, and may come after smartpad.
        if attachment.facts.sharding.engine != "ringmaster":
            self._refresh()

    def for_training(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._attachment.confirm()
        self._refresh()
        return original(*args, **kwargs)

    def for_evaluation(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._attachment.confirm()
        self._refresh()
        framed = {name: self._framed(ours, training=False) for name, (_, ours) in self._pairs.items()}
        with swapped(self._trainer, **framed):
            return original(*args, **kwargs)

    def _refresh(self) -> None:
        """Another plugin may set its own collator after smartpad has attached, and the plan may have changed."""
        attachment = self._attachment
        hosts = {id(ours): host for host, ours in self._pairs.values()}
        for name in _ATTRIBUTES:
            collator = getattr(self._trainer, name, None)
            if collator is None or (id(collator) in hosts and self._built_for is attachment.plan):
                continue
            host = hosts.get(id(collator), collator)
            ours = attachment.run.manager.hook.smartpad_build_collator(
                collator=host, tokenizer=attachment.tokenizer, plan=attachment.plan, facts=attachment.facts
            )
            if isinstance(ours, SmartPadCollator) and ours.relabel:
                attachment.run.log.info(_RELABELLED)
            self._pairs[name] = host, self._framed(ours, training=True)
            setattr(self._trainer, name, self._pairs[name][1])
        self._built_for = attachment.plan

    def _framed(self, collator: Any, training: bool) -> Any:
        wanted = self._format(training)
        if not isinstance(collator, SmartPadCollator):  # A plugin's collator, which aligns by itself.
            if not (wanted.positions or wanted.side == "left"):
                return collator
            collator = SmartPadCollator(self._attachment.tokenizer, None, fallback=collator, fast=False)
        return collator.framed(wanted)

    def _format(self, training: bool) -> BatchFormat:
        attachment, args = self._attachment, self._trainer.args
        sharding = attachment.facts.sharding
        if not training and getattr(args, "predict_with_generate", False):
            has_encoder = getattr(getattr(self._trainer.model, "config", None), "is_encoder_decoder", False)
            return BatchFormat(None if has_encoder else "left")
        if sharding.shards > 1:
            # DeepSpeed's Ulysses rejects a batch whose rows are not as many as it was told.
            fills = training and sharding.engine == "deepspeed" and sharding.ulysses > 1
            return BatchFormat("right", positions=True, rows=args.per_device_train_batch_size if fills else None)
        # A loss that we do not know may rely on the tokenizer's side, as pooling the last position does.
        if attachment.run.settings.padding_side == "auto" and attachment.loss().unit is None:
            return BatchFormat()
        return BatchFormat(attachment.plan.padding_side, positions=attachment.plan.padding_side == "left")
