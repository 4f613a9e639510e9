"""A pass is one run of the model, forward and backward, over some of a step's samples."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..arrays import Ints
from ..data.collation.fields import IGNORE_INDEX, fill_value
from .layout import Shape
from .samples import Samples
from .spans import Spans


@dataclass(frozen=True)
class Pass:
    inputs: dict[str, Any]
    """What the trainer gets in place of a micro-batch."""
    spans: Spans | None
    """The samples' boundaries, if the model's layers are to get one flat row."""
    real_tokens: int
    labels: int
    positions: int


def build_pass(samples: Samples, shape: Shape, pad_id: int) -> Pass:
    """Does not wait for the device."""
    device = samples.tokens["input_ids"].device
    # All chosen rows of pairs come first, then all rejected ones.
    starts, lengths = (each[shape.samples].T.ravel() for each in (samples.starts, samples.lengths))
    tokens = int(lengths.sum())
    spans = None if shape.flat_length is None else Spans(lengths.tolist(), shape.flat_length - tokens, device)
    if shape.width is not None:
        within = np.arange(shape.width)
        source = np.where(within < lengths[:, None], starts[:, None] + within, -1)
        inputs = _gather(samples, source, pad_id)
        inputs.update({name: values[shape.samples] for name, values in samples.extras.items()})
    else:
        assert spans is not None
        source = np.full((1, spans.total), -1)
        source[0, :tokens] = np.repeat(starts, lengths) + spans.positions[:tokens]
        inputs = {**_gather(samples, source, pad_id), "position_ids": spans.position_ids}
        # Otherwise the last token of each sample would be trained to predict the first of the next.
        inputs["labels"].masked_fill_(spans.position_ids == 0, IGNORE_INDEX)
    labelled = samples.labelled[source] & (source >= 0)
    return Pass(inputs, spans, tokens, int(labelled.sum()), shape.positions(samples.lengths.shape[1]))


def _gather(samples: Samples, source: Ints, pad_id: int) -> dict[str, Any]:
    """`source` says which token goes to each position, or -1 for padding."""
    index = torch.from_numpy(source).to(samples.tokens["input_ids"].device, non_blocking=True)
    padding = index < 0
    fields = {
        name: each[index].masked_fill_(padding, fill_value(name, pad_id)) for name, each in samples.tokens.items()
    }
    return {"attention_mask": (~padding).long(), **fields}
