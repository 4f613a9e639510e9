"""Length grouping: smartpad's own, and the host's where it would crash or mix up predictions."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import Sampler, SequentialSampler

from ..arrays import Ints
from ..data.lengths import is_indexed, row_lengths
from ..errors import ConfigError
from ..seams import around, swapped
from ..toolkit import length_sorted_order
from .attachment import Attachment


class LengthGroupedSampler(Sampler):
    """Each run of `group` indices has similar lengths. `seed` is asked at the start of each epoch."""

    def __init__(self, lengths: Ints, group: int, seed: Callable[[], int]) -> None:
        self._lengths = lengths
        self._group = group
        self._seed = seed

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[int]:
        yield from length_sorted_order(self._lengths, self._group, self._seed()).tolist()


def install_order(attachment: Attachment) -> None:
    trainer = attachment.trainer
    ours, hosts = attachment.plan.batching == "group_by_length", "group_by_length" in (attachment.facts.own_order or "")
    if ours and trainer.train_dataset is not None and not is_indexed(trainer.train_dataset):
        raise ConfigError("`smartpad.batching: group_by_length` cannot sort a stream. Use auto, or stop streaming.")

    def train_sampler(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        data, arguments = trainer.train_dataset, trainer.args
        if not is_indexed(data) or not (ours or _host_finds_no_lengths(trainer, data)):
            return original(*args, **kwargs)
        lengths = row_lengths(data, trainer.data_collator)[0].max(axis=1)
        return LengthGroupedSampler(lengths, arguments.train_batch_size * arguments.world_size, epoch_seed)

    def epoch_seed() -> int:
        # accelerate's `set_epoch` does not reach a sampler after a resume on several ranks.
        return seed_of(trainer.args) + int(trainer.state.epoch or 0)

    def eval_sampler(original: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
        if is_indexed(data) and (trainer.compute_metrics is not None or _host_finds_no_lengths(trainer, data)):
            return SequentialSampler(data)
        return original(data, *args, **kwargs)

    def test_loader(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with swapped(trainer, _get_eval_sampler=lambda data: SequentialSampler(data) if is_indexed(data) else None):
            return original(*args, **kwargs)

    # Trainer has no public way to its samplers.
    if ours or hosts:
        around(trainer, "_get_train_sampler", train_sampler)
    if hosts:
        around(trainer, "_get_eval_sampler", eval_sampler)
        around(trainer, "get_test_dataloader", test_loader)


def seed_of(arguments: Any) -> int:
    return int(arguments.seed if arguments.data_seed is None else arguments.data_seed)


def _host_finds_no_lengths(trainer: Any, data: Any) -> bool:
    return bool(len(data)) and not any(name in data[0] for name in ("input_ids", trainer.args.length_column_name))
