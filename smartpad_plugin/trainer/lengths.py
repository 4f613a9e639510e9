"""Fits a plan to the lengths in the trainer's data."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from ..config.facts import RunFacts
from ..config.settings import Settings
from ..errors import ConfigError
from ..planning.buckets import batch_widths, choose_buckets
from ..planning.plan import Plan

_MOST_READ = 20_000


def fit_to_data(plan: Plan, trainer: Any, facts: RunFacts, settings: Settings) -> Plan:
    """Choose `length_buckets`, and stop now if a sample would be padded past the model's learned positions."""
    rounding = plan.rounding
    wants_buckets = settings.length_buckets and not rounding.fixed
    may_overflow = facts.max_length is None and (rounding.learned_positions or 0) % rounding.base
    if not (wants_buckets or may_overflow):
        return plan

    others = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
    read = [_read(data, trainer.data_collator) for data in (trainer.train_dataset, *others) if data is not None]
    longest = max((max(lengths, default=0) for lengths, _ in read), default=0)
    rounding.length(longest)
    if not (wants_buckets and settings.length_buckets):
        return plan
    if not longest or not read[0][0]:
        raise ConfigError("`smartpad.length_buckets` needs tokenised data that can be read twice. Remove it.")
    if not all(whole for _, whole in read):
        longest = max(longest, facts.max_length or 0)

    args = trainer.args
    rows = 1 if facts.own_order else args.per_device_train_batch_size
    sorted_batches = args.gradient_accumulation_steps if plan.batching == "regroup" else 1
    widths = batch_widths(np.array(read[0][0]), rows, sorted_batches)
    buckets = choose_buckets(widths, longest, settings.length_buckets, rounding)
    reason = f"length_buckets: {', '.join(map(str, buckets))} waste least on this data"
    return replace(plan, rounding=replace(rounding, buckets=buckets), reasons=(*plan.reasons, reason))


def _read(data: Any, collator: Any) -> tuple[list[int], bool]:
    """Return the lengths of the samples, or of some, and whether that is all of them."""
    columns = [name for name in getattr(data, "column_names", None) or () if name.endswith("input_ids")]
    if columns and "prompt_input_ids" not in columns and getattr(data, "format", {}).get("type", "custom") != "custom":
        import pyarrow.compute

        table = data.select_columns(columns).with_format("arrow")[:]
        return np.max([pyarrow.compute.list_value_length(table[name]) for name in columns], axis=0).tolist(), True
    if hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        stride = -(-len(data) // _MOST_READ) or 1
        return [_length(data[index], collator) for index in range(0, len(data), stride)], stride == 1
    if not hasattr(data, "take"):  # Only a stream of the `datasets` library is known to start again.
        return [], False
    lengths = [_length(sample, collator) for sample in islice(data, _MOST_READ)]
    return lengths, len(lengths) < _MOST_READ


def _length(sample: Any, collator: Any) -> int:
    if isinstance(sample, Mapping) and "input_ids" in sample:
        return len(sample["input_ids"])
    batch = collator([sample])
    return int(batch["attention_mask"].sum(-1).max()) if "attention_mask" in batch else 0
