"""Builds micro-batches from a step's samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..collation.fields import IGNORE_INDEX, fill_value
from ..planning.rounding import Rounding, round_up
from .samples import Samples
from .segments import Segments


class MicroBatch(dict[str, Any]):
    """The model's inputs, with the boundaries that attention has to respect kept beside them."""

    segments: Segments | None = None


@dataclass(frozen=True)
class Builder:
    rounding: Rounding
    pad_id: int
    left: bool = False

    def rows(self, samples: Samples, group: Sequence[int]) -> MicroBatch:
        """Padded rows, as the host builds them."""
        starts, lengths = _rows_of(samples, group)
        width = self.rounding.length(int(lengths.max()))
        within = np.arange(width) - (width - lengths[:, None] if self.left else 0)
        real = (within >= 0) & (within < lengths[:, None])
        batch = self._gather(samples, starts[:, None] + within, real)
        if self.left:  # A first label has nothing to be predicted from, and padding must not change that.
            batch["labels"].masked_fill_(batch["attention_mask"].cumsum(1) == 1, IGNORE_INDEX)
        batch.update({name: values[list(group)] for name, values in samples.extras.items()})
        return batch

    def flat(self, samples: Samples, group: Sequence[int], cap: int) -> MicroBatch:
        """One row of samples end to end, no longer than `cap` if the hard rules allow."""
        starts, lengths = _rows_of(samples, group)
        segments = self.segments(lengths, cap, samples.tokens["input_ids"].device)
        source = np.zeros(segments.total, dtype=np.int64)
        real = np.arange(segments.total) < lengths.sum()
        source[real] = np.repeat(starts, lengths)
        batch = self._gather(samples, (source + segments.positions)[None], real[None])
        batch["position_ids"] = segments.position_ids
        # Otherwise the last token of each sample would be trained to predict the first of the next.
        batch["labels"].masked_fill_(segments.position_ids == 0, IGNORE_INDEX)
        batch.segments = segments
        return batch

    def segments(self, lengths: NDArray[np.int64], cap: int, device: torch.device) -> Segments:
        tokens = int(lengths.sum())
        total = round_up(tokens, self.rounding.multiple)
        if total > cap:  # The host's rows gave way at the length limit, so this row does too.
            total = round_up(tokens, self.rounding.base)
        return Segments(lengths.tolist(), total - tokens, device)

    def _gather(self, samples: Samples, source: NDArray[np.int64], real: NDArray[np.bool_]) -> MicroBatch:
        device = samples.tokens["input_ids"].device
        index = torch.from_numpy(np.where(real, source, -1)).to(device, non_blocking=True)
        padding = index < 0
        batch = MicroBatch(attention_mask=(~padding).long())
        for name, values in samples.tokens.items():
            batch[name] = values[index].masked_fill_(padding, fill_value(name, self.pad_id))
        return batch


def _rows_of(samples: Samples, group: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    return samples.starts[list(group)].T.ravel(), samples.lengths[list(group)].T.ravel()
