"""The order of the samples: smartpad's own groupings, and the host's where it would crash or mix up predictions."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import RandomSampler, Sampler, SequentialSampler
from tqdm.auto import tqdm

from ...arrays import Ints
from ...data.lengths import first_rows, is_indexed, row_lengths
from ...data.prefix_groups import PrefixGroups
from ...errors import ConfigError
from ...origins import overrides
from ...patching import Method
from ...protocols import Trainer
from ...toolkit import length_sorted_order
from ..attachment import Attachment
from ..bridge import sampling_evaluation_by


class EpochSampler(Sampler[int]):
    """`order` is asked at the start of each epoch."""

    def __init__(self, count: int, order: Callable[[], Ints]) -> None:
        self._count, self._order = count, order

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        yield from self._order().tolist()


class Order:
    def __init__(self, attachment: Attachment) -> None:
        trainer = self._trainer = attachment.trainer
        self._log, self._batching = attachment.run.log, attachment.run.settings.batching
        self.grouped_by_us = self._batching.startswith("group_by")
        self.grouped_by_host = "group_by_length" in (attachment.facts.own_order or "")
        self._found: tuple[Any, PrefixGroups] | None = None
        if self.grouped_by_us and trainer.train_dataset is not None and not is_indexed(trainer.train_dataset):
            raise ConfigError(
                f"`smartpad.batching: {self._batching}` cannot sort a stream. Use auto, or stop streaming."
            )
        if self._batching == "group_by_prefix" and overrides(trainer, "get_train_dataloader"):
            raise _other_sampler("the trainer makes its own data loader")

    def for_training(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        data, arguments = trainer.train_dataset, trainer.args
        if not is_indexed(data) or not (self.grouped_by_us or _host_finds_no_lengths(trainer, data)):
            return original(*args, **kwargs)
        if self._batching == "group_by_prefix":
            return self._by_prefix(data, original(*args, **kwargs))
        lengths = row_lengths(data, trainer.data_collator)[0].max(axis=1)
        group = arguments.train_batch_size * arguments.world_size
        return EpochSampler(len(lengths), lambda: length_sorted_order(lengths, group, self._epoch_seed()))

    def _by_prefix(self, data: Any, own: Any) -> EpochSampler:
        """`own` is the sampler that the trainer would have."""
        if not (type(own) is RandomSampler and not own.replacement and len(own) == len(data)):
            raise _other_sampler(f"the trainer draws its samples by {type(own).__name__}")
        trainer, args = self._trainer, self._trainer.args
        if self._found is None or self._found[0] is not data:
            rows, hidden = first_rows(data, trainer.data_collator), args.disable_tqdm or args.local_process_index > 0
            self._found = data, PrefixGroups.of(tqdm(rows, "Grouping by prefix", len(data), disable=hidden))
        groups = self._found[1]
        if not groups.are_found:
            self._log.warning("`batching: group_by_prefix` has found no groups in this data. Use auto.")
        micro_batch, turns = args.train_batch_size, args.gradient_accumulation_steps
        ranks = trainer.get_total_train_batch_size(args) // (micro_batch * turns)

        def order() -> Ints:
            """accelerate deals micro-batches out in turn. Each rank gets one stretch of a step, and so few groups."""
            found = groups.order(ranks * turns * micro_batch, self._epoch_seed())
            steps, rest = np.split(found, [len(found) - len(found) % (ranks * turns * micro_batch)])
            return np.append(steps.reshape(-1, ranks, turns, micro_batch).swapaxes(1, 2), rest)

        return EpochSampler(len(data), order)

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


def _other_sampler(reason: str) -> ConfigError:
    return ConfigError(
        f"`smartpad.batching: group_by_prefix` takes the place of plain shuffling, but {reason}. Use auto."
    )


def seed_of(arguments: Any) -> int:
    return int(arguments.seed if arguments.data_seed is None else arguments.data_seed)


def _host_finds_no_lengths(trainer: Trainer, data: Any) -> bool:
    return bool(len(data)) and not any(name in data[0] for name in ("input_ids", trainer.args.length_column_name))
