"""A pass is one run of the model, forward and backward, over some of a step's samples."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..arrays import Ints, ranges
from ..data.collation.fields import IGNORE_INDEX, fill_value
from ..device.copies import to_device
from ..planning.rounding import round_up
from ..samples.media import Blanks, Parts
from ..samples.samples import Samples
from ..step.layout import PassPlan
from ..step.memory import Load
from .spans import Spans


@dataclass(frozen=True)
class Targets:
    """The positions that the output layer reads. They end in padding, whose label is ignored and weighs 0."""

    positions: torch.Tensor
    """Indices into the pass's rows, laid end to end."""
    labels: torch.Tensor
    weights: torch.Tensor
    count: int
    """Without the padding."""
    host_positions: int = 0
    """About those of the host's largest micro-batch, for all of which it would make logits."""

    def to(self, device: torch.device) -> "Targets":
        positions, labels, weights = (to_device(table, device) for table in (self.positions, self.labels, self.weights))
        return replace(self, positions=positions, labels=labels, weights=weights)


@dataclass(frozen=True)
class BackboneInputs:
    """What the model's layers get in place of the trainer's inputs."""

    inputs: dict[str, Any]
    places: torch.Tensor
    """Shaped like the trainer's ids: which of the layers' outputs each position gets."""


@dataclass(frozen=True)
class Pass:
    inputs: dict[str, Any]
    """What the trainer gets in place of a micro-batch."""
    spans: Spans | None
    """The samples' boundaries, if the model's layers are to get one flat row."""
    inner: BackboneInputs | None
    """None gives the layers the trainer's inputs."""
    targets: Targets | None
    """None leaves the loss to the model and the trainer."""
    weight: float
    """Of all its labels together, or of all its pairs."""
    real_tokens: int
    shared_tokens: int
    """Those of the real ones that the layers do not compute again."""
    withheld_tokens: int
    """Those that only the layers get."""
    labels: int
    positions: int
    size: int
    """What the budget counts."""
    samples: int
    longest: int
    """The tokens of its longest row."""
    blanks: Blanks
    scale: float = 1.0
    """What the trainer's loss of it is multiplied by."""
    load: Load | None = None
    """None unless memory is planned."""
    boundary_tokens: int = 0
    """As `Samples.boundary_tokens`, for a pass that is a whole micro-batch."""

    @property
    def group(self) -> Any:
        """The `SequenceGroup` that shares it, or None."""
        return self.spans and self.spans.group


@dataclass(frozen=True)
class HostPass:
    """A micro-batch that the trainer gets as the host made it. Its calls of the model may still be flattened."""

    inputs: Any
    scale = 1.0


AnyPass = Pass | HostPass


def build_pass(samples: Samples, planned: PassPlan, pad_id: int, target_multiple: int | None = None) -> Pass:
    """With a `target_multiple` the pass gets targets, padded to it for an output layer in FP8."""
    if not planned.samples:  # A first token has no label.
        firsts, planned = replace(samples, lengths=np.ones_like(samples.lengths)), replace(planned, samples=[0])
        return replace(build_pass(firsts, planned, pad_id, target_multiple), real_tokens=0)
    device, rows = samples.device, samples.lengths.shape[1]
    # All chosen rows of pairs come first, then all rejected ones.
    starts, lengths = (table[planned.samples].T.ravel() for table in (samples.starts, samples.lengths))
    tokens, whole = int(lengths.sum()), ranges(starts, lengths)
    given = lengths if planned.ends is None else planned.ends
    if planned.width is not None:
        within = np.arange(planned.width)
        source = np.where(within < given[:, None], (starts + lengths - given)[:, None] + within, -1)
        inputs = _gather(samples.tokens, source, pad_id)
        inputs.update(samples.extras_of(np.array(planned.samples)))
    else:
        padding = (planned.unshared_length or planned.positions(rows)) - tokens
        source = np.pad(whole, (0, padding), constant_values=-1)[None]
        positions = ranges(np.zeros(len(lengths) + 1, dtype=np.int64), np.append(lengths, padding)) % lengths.max()
        position_ids = torch.from_numpy(positions[None])
        inputs = _flat(samples, samples.tokens, source, position_ids, pad_id)
        # Otherwise the last token of each sample would be trained to predict the first of the next.
        inputs["labels"].masked_fill_(position_ids == 0, IGNORE_INDEX)

    spans = inner = None
    media = samples.media if samples.media and samples.media.held_by(whole) else None
    if planned.flat_length is not None:
        spans = Spans(lengths.tolist(), planned.flat_length - tokens + planned.shared, device, planned.trie)
        spans.has_media, spans.both_ways = media is not None, media is not None and media.both_ways
        if planned.width is not None or spans.forks or samples.pooled:
            inner = backbone_inputs(samples, spans, whole, source >= 0, given, pad_id)
    if media and inner is None:
        inputs |= media.inputs(source, inputs.get("position_ids", torch.arange(source.shape[1])))

    # A position predicts the token after it. A sample's first token is never labelled, so no target crosses samples.
    labelled = samples.labelled[source] & (source >= 0)
    labelled[:, 0] = False
    read, weights = np.flatnonzero(labelled) - 1, 1 / samples.denominators[planned.samples]
    ends = lengths.cumsum() if planned.width is None else planned.width * np.arange(1, len(lengths) + 1)
    by_label = np.tile(weights, rows)[np.searchsorted(ends, read, side="right")]
    labels = inputs.get("labels", inputs["input_ids"])
    targets = _targets(labels, read, by_label, target_multiple, samples.host_positions) if target_multiple else None
    blanks = {medium: blank for medium, blank in samples.blanks.items() if not (media and medium.moves)}
    return Pass(
        _placed(inputs, device),
        spans,
        inner,
        targets=targets and targets.to(device),
        weight=float((by_label if rows == 1 else weights).sum()),
        real_tokens=tokens,
        shared_tokens=planned.shared,
        withheld_tokens=tokens - int(given.sum()),
        labels=int(samples.labelled[whole].sum()),
        positions=planned.positions(rows),
        size=planned.size(rows),
        samples=len(planned.samples),
        longest=int(lengths.max()),
        blanks={medium: _placed(blank, device) for medium, blank in blanks.items()},
    )


def backbone_inputs(
    samples: Samples, spans: Spans, whole: Ints, real: NDArray[np.bool_], given: Ints, pad_id: int
) -> BackboneInputs:
    """The trainer has the last `given` tokens of each row, at its `real` positions."""
    source, places = np.full((1, spans.total), -1), np.zeros(real.shape, dtype=np.int64)
    source[0, np.concatenate(spans.places)] = whole
    places[real] = np.concatenate([own[-count:] for own, count in zip(spans.places, given.tolist(), strict=True)])
    positions = torch.from_numpy(spans.positions[None])
    inputs = _flat(samples, samples.for_layers, source, positions, pad_id)
    inputs |= samples.media.inputs(source, positions) if samples.media else {}
    return BackboneInputs(_placed(inputs, spans.device), to_device(places, spans.device))


def _placed(inputs: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    return {
        name: Parts(to_device(part, device) for part in value) if isinstance(value, Parts) else to_device(value, device)
        for name, value in inputs.items()
    }


def _flat(
    samples: Samples, tokens: dict[str, torch.Tensor], source: Ints, positions: torch.Tensor, pad_id: int
) -> dict[str, Any]:
    inputs = {"position_ids": positions, **_gather(tokens, source, pad_id)}  # A pack that stays whole has its own.
    # The tail attends only to itself. A pad token whose embedding is zero would stay zero through every layer,
    # where some models' gradients are NaN.
    first_of_text = int((samples.media.owners[source[0]] < 0).argmax()) if samples.media else 0
    inputs["input_ids"][0, int((source >= 0).sum()) :] = inputs["input_ids"][0, first_of_text]
    return inputs


def targets_of(labels: torch.Tensor, multiple: int) -> Targets:
    """Of rows whose loss stays the model's own, and so has no weights. `labels` are on the CPU."""
    labelled = (labels != IGNORE_INDEX).numpy()
    labelled[:, 0] = False
    read = np.flatnonzero(labelled) - 1
    return _targets(labels, read, np.zeros(len(read)), multiple, 0)


def _targets(
    labels: torch.Tensor, read: Ints, weights: NDArray[np.float64], multiple: int, host_positions: int
) -> Targets:
    padding = (0, round_up(len(read) + 1, multiple) - len(read))
    positions, padded_weights = (
        torch.from_numpy(np.pad(table, padding)) for table in (read, weights.astype(np.float32))
    )
    following = torch.nn.functional.pad(labels.flatten()[positions[: len(read)] + 1], padding, value=IGNORE_INDEX)
    return Targets(positions, following, padded_weights, len(read), host_positions)


def _gather(tokens: dict[str, torch.Tensor], source: Ints, pad_id: int) -> dict[str, Any]:
    """`source` says which token goes to each position, or -1 for padding."""
    index = torch.from_numpy(source)
    padding = index < 0
    fields = {name: values[index].masked_fill_(padding, fill_value(name, pad_id)) for name, values in tokens.items()}
    return {"attention_mask": (~padding).long(), **fields}
