"""A step's samples, whatever micro-batches they came in."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..arrays import Ints
from ..data.collation.fields import IGNORE_INDEX
from ..device.copies import CPU, to_device
from .media import Blanks, Media
from .trie import Trie, build_trie

FOR_THE_LOSS = ("labels", "completion_mask")
"""The per-token fields that the layers do not get."""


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
        return np.add.reduceat(self.label_counts, np.cumsum([0, *self.sizes[:-1]]))

    @cached_property
    def label_counts(self) -> Ints:
        """Of each sample."""
        before = np.concatenate([[0], self.labelled.cumsum()])
        return (before[self.starts + self.lengths] - before[self.starts]).sum(axis=1)

    @cached_property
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
        return (self.starts + self.lengths - places[places.searchsorted(self.starts)] + 1).clip(1)

    @cached_property
    def trie(self) -> Trie:
        """Of the rows, sample by sample. Labels do not reach the layers."""
        content = torch.stack(list(self.for_layers.values()), dim=1).numpy()
        if self.media:
            content = np.column_stack([content, self.media.contents(content[:, 0])])
        bounds = zip(self.starts.ravel().tolist(), self.lengths.ravel().tolist(), strict=True)
        return build_trie([content[start : start + length] for start, length in bounds])

    @cached_property
    def patches(self) -> Ints | None:
        """How many positions a vision tower computes for each sample."""
        return self.media.patches(self.starts, self.lengths).sum(axis=1) if self.media else None

    @property
    def for_layers(self) -> dict[str, torch.Tensor]:
        return {name: values for name, values in self.tokens.items() if name not in FOR_THE_LOSS}
