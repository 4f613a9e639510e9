"""Takes a step's samples out of the host's padded micro-batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..arrays import Ints
from ..data.collation.fields import IGNORE_INDEX, fill_value
from ..device.copies import CPU, to_device
from .media import Blanks, Media
from .sides import joined
from .trie import Trie, build_trie

_REQUIRED = {1: {"input_ids", "attention_mask", "labels"}, 2: {"input_ids", "attention_mask"}}
_PER_TOKEN = ("input_ids", "labels", "completion_mask")
_PER_PAIR = ("ref_chosen_logps", "ref_rejected_logps", "margin")


class Unsuitable(Exception):
    """Micro-batches that cannot be laid out anew. The message says why."""


class OddRows(Unsuitable):
    """The fault is in these rows, and the next batch may not have it."""


@dataclass(frozen=True)
class Samples:
    """A sample is a row of the host's, a stretch of a pack, or the two rows of a pair. Its tokens are on the CPU."""

    tokens: dict[str, torch.Tensor]
    """Per-token fields, each as one long vector."""
    starts: NDArray[np.int64]
    """[samples, rows per sample]: where each row begins in `tokens`."""
    lengths: NDArray[np.int64]
    extras: dict[str, torch.Tensor]
    """Fields with one value per sample, on any device."""
    sizes: list[int]
    """How many samples each of the host's micro-batches held."""
    denominators: NDArray[Any]
    """What the host's loss divides each label of a sample by, or each pair. Its weight is one over this."""
    media: Media | None = None
    blanks: Blanks = field(default_factory=dict)
    pooled: bool = False
    """Whether every rank of a Ulysses group has these same samples, and computes a stretch of each pass."""
    ranks: int = 1
    """How many ranks these are assigned to. `sizes` then has the micro-batches of all, rank by rank."""
    padded_sizes: Sequence[int] = ()
    """Like `sizes`, the positions of each micro-batch. Only packs have them."""
    boundary_tokens: int = 0
    """How many of this rank's tokens count as padding, such as those that a sample takes from the next to predict."""
    device: torch.device = CPU
    """Where their passes run."""
    count: float | None = None
    """The trainer's count of labels, by which the model's own loss would divide."""

    def chosen(self, samples: Ints, sizes: list[int]) -> "Samples":
        """Some of them, which stand for micro-batches of these `sizes`."""
        tables = {name: getattr(self, name)[samples] for name in ("starts", "lengths", "denominators")}
        padded_sizes = [max(self.padded_sizes)] * len(sizes) if self.padded_sizes else ()
        return replace(self, **tables, extras=self.extras_of(samples), sizes=sizes, ranks=1, padded_sizes=padded_sizes)

    def extras_of(self, samples: Ints) -> dict[str, torch.Tensor]:
        return {name: values[to_device(samples, values.device)] for name, values in self.extras.items()}

    def rank_samples(self, samples: Ints) -> "Samples":
        """Those that one rank is assigned."""
        return self.chosen(
            samples, [len(samples)] if self.padded_sizes else self.sizes[: len(self.sizes) // self.ranks]
        )

    def over_labels(self, counts: Sequence[float | None]) -> "Samples":
        """Weigh by a count of labels for each micro-batch. Where that is None, by the micro-batch's own labels."""
        if None in counts:
            own = self.labels_by_micro_batch().tolist()
            counts = [drawn if count is None else count for count, drawn in zip(counts, own, strict=True)]
        return replace(self, denominators=np.repeat([float(count or 1) for count in counts], self.sizes))

    def labels_by_micro_batch(self) -> Ints:
        before = np.concatenate([[0], self.labelled.cumsum()])
        labels = (before[self.starts + self.lengths] - before[self.starts]).sum(axis=1)
        counts: Ints = np.add.reduceat(labels, np.cumsum([0, *self.sizes[:-1]]))
        return counts

    @property
    def host_positions(self) -> int:
        """Those of the host's largest micro-batch, if that has the longest row."""
        return int(max(self.padded_sizes, default=max(self.sizes) * self.lengths.shape[1] * self.lengths.max()))

    @cached_property
    def labelled(self) -> NDArray[np.bool_]:
        """Which of `tokens` are predicted from the ones before them."""
        if "labels" in self.tokens:
            found = self.tokens["labels"] != IGNORE_INDEX
        else:
            found = self.tokens.get("completion_mask", torch.zeros_like(self.tokens["input_ids"])) != 0
        labelled: NDArray[np.bool_] = found.numpy()
        labelled[self.starts] = False
        return labelled

    @cached_property
    def answers(self) -> Ints:
        """Like `lengths`: how many tokens a row has from the one that predicts its first label, or 1 without any."""
        places = np.append(np.flatnonzero(self.labelled), len(self.labelled))
        found: Ints = (self.starts + self.lengths - places[places.searchsorted(self.starts)] + 1).clip(1)
        return found

    @cached_property
    def trie(self) -> Trie:
        """Of the rows, sample by sample. Labels do not reach the layers."""
        content = torch.stack(list(self.for_layers.values()), dim=1).numpy()
        if self.media:
            content = np.column_stack([content, self.media.contents(content[:, 0])])
        bounds = zip(self.starts.ravel().tolist(), self.lengths.ravel().tolist(), strict=True)
        return build_trie([content[start : start + length] for start, length in bounds])

    @property
    def patches(self) -> Ints | None:
        """How many positions a vision tower computes for each sample."""
        return self.media.patches(self.starts, self.lengths).sum(axis=1) if self.media else None

    @property
    def for_layers(self) -> dict[str, torch.Tensor]:
        return {name: each for name, each in self.tokens.items() if name not in _PER_TOKEN[1:]}


def take_samples(batches: Sequence[Any], rows_per_sample: int, token_fields: Sequence[str] = ()) -> Samples:
    """Raises Unsuitable unless the batches are padded rows of text. They have been fetched to the CPU.

    `token_fields` are the further per-token inputs that this model may get. The samples are weighed for a mean over
    each micro-batch's pairs.
    """
    batches = list(map(joined, batches)) if rows_per_sample == 2 else batches
    for batch in batches:
        _check_fields(batch, batches[0], rows_per_sample, token_fields)
    found = torch.cat([_row_lengths(batch) for batch in batches]).numpy()
    if (found <= 0).any():
        raise OddRows("the batches have empty rows, gaps in their mask, or labels that depend on padding")

    starts, lengths, row, offset = [], [], 0, 0
    for batch in batches:
        rows, width = batch["input_ids"].shape
        own = found[row : row + rows]
        begin = offset + np.arange(rows) * width
        # A batch of pairs holds all chosen rows, then all rejected ones.
        starts.append(begin.reshape(rows_per_sample, -1).T)
        lengths.append(own.reshape(rows_per_sample, -1).T)
        row, offset = row + rows, offset + rows * width

    def end_to_end(names: Sequence[str]) -> dict[str, torch.Tensor]:
        return {name: torch.cat([b[name].reshape(-1) for b in batches]) for name in names if name in batches[0]}

    sizes = [len(part) for part in lengths]
    tokens, per_pair = end_to_end((*_PER_TOKEN, *token_fields)), np.repeat(sizes, sizes)
    return Samples(tokens, np.concatenate(starts), np.concatenate(lengths), end_to_end(_PER_PAIR), sizes, per_pair)


def _check_fields(batch: Any, first: Any, rows_per_sample: int, token_fields: Sequence[str]) -> None:
    if not isinstance(batch, Mapping) or batch.keys() != first.keys():
        raise Unsuitable("the batches of one step differ in their fields")
    required = _REQUIRED[rows_per_sample]
    optional = {*_PER_TOKEN, *_PER_PAIR} if rows_per_sample == 2 else set(token_fields)
    if others := set(batch) - required - optional:
        raise Unsuitable(f"the batches hold more than plain text ({', '.join(sorted(others))})")
    if missing := required - set(batch):
        raise Unsuitable(f"the batches have no {' or '.join(sorted(missing))}")
    shape: tuple[int, ...] = getattr(batch["input_ids"], "shape", ())
    if len(shape) != 2 or shape[0] % rows_per_sample:
        raise Unsuitable("the batches are not rows of tokens")
    for name, value in batch.items():
        expected = (shape[0] // 2,) if name in _PER_PAIR else shape
        if not torch.is_tensor(value) or value.shape != expected:
            raise Unsuitable(f"`{name}` does not follow the rows of `input_ids`")


def _row_lengths(batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return each row's length, or 0 for a row whose padding matters."""
    mask = batch["attention_mask"]
    lengths = (mask != 0).sum(1, keepdim=True)
    real = torch.arange(mask.shape[1]) < lengths
    wrong = mask != real
    for name in _PER_TOKEN[1:]:
        if name in batch:
            wrong |= (batch[name] != fill_value(name, 0)) & ~real
    return torch.where(wrong.any(1), 0, lengths[:, 0])
