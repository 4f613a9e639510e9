"""What `smartpad.packing` needs of Axolotl: samples uncut, and the real number of steps."""

import copy
import logging
from collections.abc import Mapping
from functools import partial
from math import ceil
from types import SimpleNamespace
from typing import Any

from smartpad_plugin.config.settings import UNCUT, Settings
from smartpad_plugin.data.packing.padding import Padding

from .patches import configure_warm_up


def load_uncut(cfg: Any, settings: Settings) -> Any:
    from axolotl.common.datasets import load_datasets
    from axolotl.utils.data.utils import handle_long_seq_in_dataset

    unlimited = copy.copy(cfg)
    unlimited["sequence_len"] = UNCUT
    loaded = load_datasets(cfg=unlimited)
    if loaded.eval_dataset is not None and not settings.packs_evaluation:
        loaded.eval_dataset = handle_long_seq_in_dataset(loaded.eval_dataset, cfg.sequence_len, cfg)
    return loaded


def limit_stream(cfg: Any, trainer: Any) -> None:
    """In a stream it is the host's packer that drops long samples."""
    trainer.train_dataset = trainer.train_dataset.filter(_Fits(cfg.sequence_len, Padding.of(trainer.processing_class)))


class _Fits:
    def __init__(self, limit: int, padding: Padding) -> None:
        self._padding = padding
        self._limit = limit
        self._dropped = 0

    def __call__(self, sample: Mapping[str, Any]) -> bool:
        if len(self._padding.remove(sample)["input_ids"]) <= self._limit:
            return True
        self._dropped += 1
        if self._dropped.bit_count() == 1:  # The 1st, 2nd, 4th and so on.
            logging.getLogger("axolotl.smartpad").warning(
                "smartpad: %d samples so far were longer than `sequence_len` and were dropped, as the host's packer "
                "does. Set `packing_strategy: bfd_split` to keep them.",
                self._dropped,
            )
        return False


def end_documents(trainer: Any) -> None:
    """In pretraining it is the host's packer that adds EOS."""
    with_eos = partial(_with_eos, Padding.of(trainer.processing_class))
    trainer.train_dataset = trainer.train_dataset.with_format(None).map(with_eos)


def _with_eos(padding: Padding, sample: Mapping[str, Any]) -> Mapping[str, Any]:
    sample, eos_id = padding.remove(sample), padding.eos_id
    if sample["input_ids"][-1:] == [eos_id]:
        return sample
    ends = {"input_ids": eos_id, "labels": eos_id, "attention_mask": 1}
    return {name: [*sample[name], end] for name, end in ends.items()}


def follow_packs(cfg: Any, trainer: Any, packs: int) -> None:
    """The host fixed the step total and the warm-up from the number of samples."""
    args = trainer.args
    per_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    steps = ceil(cfg.num_epochs * ceil(packs / per_step))
    args.max_steps = cfg.max_steps or steps
    vars(args).update(configure_warm_up(SimpleNamespace(cfg=cfg), min(steps, args.max_steps)))
