"""A pass is one run of the model, forward and backward, over some of a step's samples."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..arrays import Ints
from ..data.collation.fields import IGNORE_INDEX, fill_value
from ..planning.rounding import round_up
from .layout import Shape
from .samples import Samples
from .spans import Spans


@dataclass(frozen=True)
class Targets:
    """The positions that the output layer reads. They end in padding, whose label is ignored and weighs 0."""

    positions: torch.Tensor
    """Indices into the pass's rows, laid end to end."""
    labels: torch.Tensor
    weights: torch.Tensor

    def to(self, device: torch.device) -> "Targets":
        return Targets(self.positions.to(device), self.labels.to(device), self.weights.to(device))


@dataclass(frozen=True)
class Pass:
    inputs: dict[str, Any]
    """What the trainer gets in place of a micro-batch."""
    spans: Spans | None
    """The samples' boundaries, if the model's layers are to get one flat row."""
    targets: Targets | None
    """None leaves the loss to the model and the trainer."""
    weight: float
    """Of all its labels together, or of all its pairs."""
    real_tokens: int
    labels: int
    positions: int
    sample_length: float
    """Of the sample that the average token is in."""


def build_pass(samples: Samples, shape: Shape, pad_id: int, target_multiple: int | None = None) -> Pass:
    """With a `target_multiple` the pass gets targets, padded to it for an output layer in FP8."""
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
        # The tail attends only to itself. A pad token whose embedding is zero would stay zero through every layer,
        # where some models' gradients are NaN.
        inputs["input_ids"][0, tokens:] = inputs["input_ids"][0, 0]
        # Otherwise the last token of each sample would be trained to predict the first of the next.
        inputs["labels"].masked_fill_(spans.position_ids == 0, IGNORE_INDEX)

    # A position predicts the token after it. A sample's first token is never labelled, so no target crosses samples.
    read = np.flatnonzero(samples.labelled[source] & (source >= 0)) - 1
    weights, rows = 1 / samples.denominators[shape.samples], samples.lengths.shape[1]
    if rows == 1:
        ends = lengths.cumsum() if shape.width is None else shape.width * np.arange(1, len(lengths) + 1)
        weights = weights[np.searchsorted(ends, read, side="right")]
    targets = _targets(inputs["labels"], read, weights, target_multiple) if target_multiple else None
    counts = tokens, len(read), shape.positions(rows), float(lengths @ lengths) / tokens
    return Pass(inputs, spans, targets, float(weights.sum()), *counts)


def _targets(labels: torch.Tensor, read: Ints, weights: NDArray[np.float64], multiple: int) -> Targets:
    padding = (0, round_up(len(read) + 1, multiple) - len(read))
    positions, padded_weights = (
        torch.from_numpy(np.pad(each, padding)).to(labels.device, non_blocking=True)
        for each in (read, weights.astype(np.float32))
    )
    following = labels.flatten()[positions[: len(read)] + 1]
    return Targets(positions, torch.nn.functional.pad(following, padding, value=IGNORE_INDEX), padded_weights)


def _gather(samples: Samples, source: Ints, pad_id: int) -> dict[str, Any]:
    """`source` says which token goes to each position, or -1 for padding."""
    index = torch.from_numpy(source).to(samples.tokens["input_ids"].device, non_blocking=True)
    padding = index < 0
    fields = {
        name: each[index].masked_fill_(padding, fill_value(name, pad_id)) for name, each in samples.tokens.items()
    }
    return {"attention_mask": (~padding).long(), **fields}
