"""Fits a plan to the lengths in the trainer's data."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..config.facts import RunFacts
from ..config.settings import Settings
from ..data.lengths import is_indexed, row_lengths
from ..errors import ConfigError
from ..planning.buckets import batch_widths, choose_buckets
from ..planning.plan import Plan
from ..planning.rounding import Rounding
from ..planning.strategy import Strategy
from ..protocols import Trainer
from ..step.sizes import with_sizes

_MOST_READ = 20_000


def fit_to_data(plan: Plan, trainer: Trainer, facts: RunFacts, settings: Settings) -> Plan:
    """Choose `length_buckets`, and stop now if a sample would be padded past the model's learned positions."""
    rounding = plan.rounding
    wants_buckets = settings.length_buckets and not (rounding.fixed or settings.packing)
    may_overflow = facts.max_length is None and (rounding.learned_positions or 0) % rounding.least_multiple
    if not (wants_buckets or may_overflow):
        return plan

    read = [row_lengths(data, trainer.data_collator, _MOST_READ) for data in _data_sets(trainer)]
    longest = max((int(lengths.max(initial=0)) for lengths, _ in read), default=0)
    rounding.length(longest)
    if not (wants_buckets and settings.length_buckets):
        return plan
    if not longest or not len(read[0][0]):
        raise ConfigError("`smartpad.length_buckets` needs tokenised data that can be read twice. Remove it.")
    if not all(whole for _, whole in read):
        longest = max(longest, facts.max_length or 0)

    args = trainer.args
    rows = 1 if facts.own_order else args.per_device_train_batch_size
    sorted_batches = args.gradient_accumulation_steps if plan.batching == "regroup" else 1
    widths = batch_widths(read[0][0].max(axis=1), rows, sorted_batches)
    buckets = choose_buckets(widths, longest, settings.length_buckets, rounding)
    reason = f"length_buckets: {', '.join(map(str, buckets))} waste least on this data"
    return replace(plan, rounding=replace(rounding, buckets=buckets), reasons=(*plan.reasons, reason))


def sizes_for_compiler(trainer: Trainer, rounding: Rounding, strategy: Strategy) -> tuple[Strategy, list[int]]:
    data, args = trainer.train_dataset, trainer.args
    reads = strategy.fixes_sizes and is_indexed(data)
    lengths = row_lengths(data, trainer.data_collator, _MOST_READ)[0] if reads else np.zeros((0, 1), int)
    step = args.train_batch_size, args.gradient_accumulation_steps
    return with_sizes(strategy, lengths[:, 0], *step, rounding.kernel_multiple)


def _data_sets(trainer: Trainer) -> list[Any]:
    given = getattr(trainer, "eval_dataset", None)
    others = given.values() if isinstance(given, dict) else [given]
    return [data for data in (trainer.train_dataset, *others) if data is not None]
