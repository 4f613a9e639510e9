"""What `smartpad.packing` needs of Axolotl: its own packers off, samples uncut, and the real number of steps."""

import copy
from functools import partial
from types import SimpleNamespace
from typing import Any

from smartpad_plugin.config.settings import UNCUT, Settings
from smartpad_plugin.planning.rounding import round_up

from .seams import configure_warm_up


def switch_off_host_packing(cfg: Any) -> None:
    for key in ("sample_packing", "eval_sample_packing", "pretraining_sample_concatenation", "batch_flattening"):
        if cfg.get(key):
            cfg[key] = False


def load_uncut(cfg: Any, settings: Settings) -> Any:
    from axolotl.common.datasets import load_datasets
    from axolotl.utils.data.utils import handle_long_seq_in_dataset

    unlimited = copy.copy(cfg)
    unlimited["sequence_len"] = UNCUT
    loaded = load_datasets(cfg=unlimited)
    if loaded.eval_dataset is not None and not settings.packs_evaluation:
        loaded.eval_dataset = handle_long_seq_in_dataset(loaded.eval_dataset, cfg.sequence_len, cfg)
    return loaded


def end_documents(trainer: Any) -> None:
    """In pretraining it is the host's packer that adds EOS."""
    trainer.train_dataset = trainer.train_dataset.with_format(None).map(
        partial(_with_eos, trainer.processing_class.eos_token_id)
    )


def _with_eos(eos_id: int, sample: dict[str, Any]) -> dict[str, Any]:
    if sample["input_ids"][-1:] == [eos_id]:
        return sample
    ends = {"input_ids": eos_id, "labels": eos_id, "attention_mask": 1}
    return {name: [*sample[name], end] for name, end in ends.items()}


def follow_packs(cfg: Any, trainer: Any, packs: int) -> None:
    """The host fixed the step total and the warm-up from the number of samples."""
    args = trainer.args
    per_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    steps = int(-(-cfg.num_epochs * (round_up(packs, per_step) // per_step) // 1))
    args.max_steps = cfg.max_steps or steps
    vars(args).update(configure_warm_up(SimpleNamespace(cfg=cfg), min(steps, args.max_steps)))
