"""Length grouping: smartpad's own, and the host's where it would crash or mix up predictions."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import Sampler, SequentialSampler

from ...arrays import Ints
from ...data.lengths import is_indexed, row_lengths
from ...errors import ConfigError
from ...patching import Method
from ...protocols import Trainer
from ...toolkit import length_sorted_order
from ..attachment import Attachment
from ..bridge import sampling_evaluation_by


class LengthGroupedSampler(Sampler[int]):
    """Each run of `group` indices has similar lengths. `seed` is asked at the start of each epoch."""

    def __init__(self, lengths: Ints, group: int, seed: Callable[[], int]) -> None:
        self._lengths = lengths
        self._group = group
        self._seed = seed

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[int]:
        yield from length_sorted_order(self._lengths, self._group, self._seed()).tolist()


class Order:
    def __init__(self, attachment: Attachment) -> None:
        trainer = self._trainer = attachment.trainer
        self.grouped_by_us = attachment.plan.batching == "group_by_length"
        self.grouped_by_host = "group_by_length" in (attachment.facts.own_order or "")
        if self.grouped_by_us and trainer.train_dataset is not None and not is_indexed(trainer.train_dataset):
            raise ConfigError("`smartpad.batching: group_by_length` cannot sort a stream. Use auto, or stop streaming.")

    def for_training(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        data, arguments = trainer.train_dataset, trainer.args
        if not is_indexed(data) or not (self.grouped_by_us or _host_finds_no_lengths(trainer, data)):
            return original(*args, **kwargs)
        lengths = row_lengths(data, trainer.data_collator)[0].max(axis=1)
        return LengthGroupedSampler(lengths, arguments.train_batch_size * arguments.world_size, self._epoch_seed)

    def for_evaluation(self, original: Method, data: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if is_indexed(data) and (trainer.compute_metrics is not None or _host_finds_no_lengths(trainer, data)):
            return SequentialSampler(data)
        return original(data, *args, **kwargs)

    def for_prediction(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        with sampling_evaluation_by(self._trainer, lambda data: SequentialSampler(data) if is_indexed(data) else None):
            return original(*args, **kwargs)

    def _epoch_seed(self) -> int:
        # accelerate's `set_epoch` does not reach a sampler after a resume on several ranks.
        return seed_of(self._trainer.args) + int(self._trainer.state.epoch or 0)


def seed_of(arguments: Any) -> int:
    return int(arguments.seed if arguments.data_seed is None else arguments.data_seed)


def _host_finds_no_lengths(trainer: Trainer, data: Any) -> bool:
    return bool(len(data)) and not any(name in data[0] for name in ("input_ids", trainer.args.length_column_name))
