"""Packing on a live trainer: its loaders get packs."""

import copy
from collections.abc import Mapping
from typing import Any

from ...data.collation.collator import SmartPadCollator
from ...data.collation.fields import text_tokenizer
from ...data.lengths import is_indexed
from ...data.packing.collator import PackCollator
from ...data.packing.datasets import BUFFER_SAMPLES, KEPT_WHOLE, PackedDataset, PackedStream
from ...data.packing.padding import Padding
from ...data.packing.pieces import Pieces, lay_out
from ...errors import ConfigError
from ...patching import Method, patch_attr
from ...planning.packing import Packing
from ...planning.rounding import Rounding
from ...private.of_trainers import dropping_unused_columns
from ..attachment import Attachment
from .order import seed_of


class Packer:
    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._trainer = attachment.trainer
        self._log = attachment.run.log
        self._laid_out: dict[tuple[int, int], tuple[Any, Pieces]] = {}

    @property
    def _packing(self) -> Packing:
        assert self._attachment.plan.packing is not None
        return self._attachment.plan.packing

    def count_packs(self) -> int | None:
        """How many an epoch of training has, or None for a stream."""
        packed = self._packed(self._trainer.train_dataset, training=True)
        return len(packed) if is_indexed(packed) else None

    def for_training(self, original: Method) -> Any:
        trainer = self._trainer
        if trainer.train_dataset is None:
            return original()
        packed = self._packed(trainer.train_dataset, training=True)
        self._announce(packed)
        with patch_attr(trainer, train_dataset=packed, data_collator=self._collator(packed, training=True)):
            return original()

    def for_evaluation(self, original: Method, eval_dataset: Any = None) -> Any:
        trainer, named = self._trainer, isinstance(eval_dataset, str)
        data = trainer.eval_dataset[eval_dataset] if named else eval_dataset
        data = trainer.eval_dataset if data is None else data
        if data is None or trainer.compute_metrics is not None:
            self._log.info("the evaluation data is not packed, because its predictions need one row for each sample")
            return original(eval_dataset)
        packed = self._packed(data, training=False)
        collator = self._collator(packed, training=False)
        with patch_attr(trainer, eval_dataset={eval_dataset: packed} if named else packed, data_collator=collator):
            return original(eval_dataset if named else None)

    def _packed(self, data: Any, training: bool) -> Any:
        args, packing = self._trainer.args, self._packing
        rows = args.train_batch_size if training else args.eval_batch_size
        # Left uneven, accelerate would repeat packs on some ranks, and `drop_last` would lose some.
        unit = rows * args.world_size if args.world_size > 1 or args.dataloader_drop_last else 1
        tokenizer = getattr(self._trainer.data_collator, "tokenizer", None)
        padding = Padding.of(text_tokenizer(self._attachment.tokenizer if tokenizer is None else tokenizer))
        if not is_indexed(data):
            return PackedStream(data, packing.capacity, packing.strategy, unit, training, seed_of(args), padding)
        if len(data) and not (isinstance(data[0], Mapping) and "input_ids" in data[0]):
            raise ConfigError("`smartpad.packing` needs samples that are tokenised, with `input_ids`. Remove it.")
        key = id(data), packing.capacity
        if key not in self._laid_out:
            lengths, removed = padding.measure(data)
            if removed:
                self._log.info(f"the samples arrive padded. Packs leave out those {removed:,} positions.")
            self._laid_out[key] = data, lay_out(lengths, packing.capacity, packing.strategy)
        return PackedDataset(data, self._laid_out[key][1].evened(unit, fill=training), padding)

    def _collator(self, packed: Any, training: bool) -> PackCollator:
        attachment, packing, inner = self._attachment, self._packing, self._trainer.data_collator
        if isinstance(inner, SmartPadCollator):
            inner = copy.copy(inner)
            inner.rounding = Rounding()
        # The trainer cannot reach the samples inside a pack to take unused columns out of them.
        inner = dropping_unused_columns(self._trainer, inner)
        rounding, restarts = attachment.plan.rounding, packing.strategy != "wrapped"
        collator = PackCollator(inner, packing.capacity, rounding, attachment.pad_id, restarts, training)
        if is_indexed(packed) and len(packed):  # Refuse now, and not from inside a worker.
            collator([packed[0]])
        return collator

    def _announce(self, packed: Any) -> None:
        args, capacity = self._trainer.args, self._packing.capacity
        rows = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        if not is_indexed(packed):
            self._log.info(
                f"packing a stream, at most {BUFFER_SAMPLES:,} samples at a time. A step now holds {rows} packs in "
                f"place of {rows} samples, which bears on the learning rate."
            )
            return
        pieces, samples = packed.pieces, len(packed.data)
        tokens, count = pieces.tokens, max(len(pieces), 1)
        self._log.info(
            f"packed {samples:,} samples into {count:,} packs, {tokens.sum() / count / capacity:.1%} full. A step now "
            f"holds about {min(rows / count, 1) * samples:.0f} samples in place of {rows}, which bears on the "
            "learning rate."
        )
        if cut := pieces.cut_tokens:
            self._log.info(f"{pieces.split_samples:,} samples were split: {cut:,} tokens go on in another pack.")
        if too_long := int((tokens > capacity).sum()):
            self._log.warning(f"{too_long:,} samples are longer than a pack of {capacity} tokens. {KEPT_WHOLE}")


def at_least_one(count_labels: Method, *args: Any, **kwargs: Any) -> Any:
    """A pack can hold nothing but a piece of a long prompt. Its loss is then 0, and not 0/0."""
    count = count_labels(*args, **kwargs)
    return count if count is None else count + (count == 0)
