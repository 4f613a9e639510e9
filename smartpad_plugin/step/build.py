"""Builds micro-batches from a step's samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..data.collation.fields import IGNORE_INDEX, fill_value
from ..planning.rounding import Rounding
from .samples import Samples
from .spans import Spans


class MicroBatch(dict[str, Any]):
    """The model's inputs, with the boundaries that attention has to respect kept beside them."""

    spans: Spans | None = None


@dataclass(frozen=True)
class Builder:
    rounding: Rounding
    pad_id: int

    def rows(self, samples: Samples, group: Sequence[int]) -> MicroBatch:
        """Padded rows, as the host builds them."""
        starts, lengths = _rows_of(samples, group)
        width = self.rounding.length(int(lengths.max()))
        within = np.arange(width)
        batch = self._gather(samples, starts[:, None] + within, within < lengths[:, None])
        batch.update({name: values[list(group)] for name, values in samples.extras.items()})
        return batch

    def flat(self, samples: Samples, group: Sequence[int], cap: int) -> MicroBatch:
        """One row of samples end to end, no longer than `cap` if the hard rules allow."""
        starts, lengths = _rows_of(samples, group)
        spans = self.spans(lengths, cap, samples.tokens["input_ids"].device)
        source = np.zeros(spans.total, dtype=np.int64)
        real = np.arange(spans.total) < lengths.sum()
        source[real] = np.repeat(starts, lengths)
        batch = self._gather(samples, (source + spans.positions)[None], real[None])
        batch["position_ids"] = spans.position_ids
        # Otherwise the last token of each sample would be trained to predict the first of the next.
        batch["labels"].masked_fill_(spans.position_ids == 0, IGNORE_INDEX)
        batch.spans = spans
        return batch

    def spans(self, lengths: NDArray[np.int64], cap: int, device: torch.device) -> Spans:
        tokens = int(lengths.sum())
        return Spans(lengths.tolist(), self.rounding.flat_length(tokens, cap) - tokens, device)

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
