"""Lays the padded rows of one call of a backbone end to end. It needs to know nothing of the loss."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..arrays import ranges
from ..data.collation.fields import IGNORE_INDEX
from ..device.copies import to_cpu, to_device
from ..samples.samples import Samples
from ..step.layout import StepLayout
from ..step.plan import Pool, plan_step
from .build import BackboneInputs, backbone_inputs
from .spans import Spans

LEAST_SAVING = 0.03


class Call(NamedTuple):
    spans: Spans
    inner: BackboneInputs
    real: torch.Tensor
    """Shaped like the rows: which positions are no padding."""
    tokens: int
    shared: int


class Rows(NamedTuple):
    """Each row is one stretch of tokens, with padding on either side."""

    samples: Samples
    real: Any
    has_padding: bool
    pads_left: bool


def read_rows(ids: torch.Tensor, mask: torch.Tensor | None, positions: torch.Tensor | None) -> Rows | None:
    """None for a row that is empty, has a gap or holds a pack. Waits for the device once."""
    count, width = ids.shape
    if (mask is not None and mask.shape != ids.shape) or (
        positions is not None and positions.shape not in (ids.shape, (1, width))
    ):
        return None
    fields = {"ids": ids, "mask": mask, "positions": positions}
    given = {name: tensor for name, tensor in fields.items() if tensor is not None}
    fetched = dict(zip(given, to_cpu(list(given.values())), strict=True))
    own = fetched.get("positions", torch.arange(width)).expand(count, width)
    shown, counted = fetched.get("mask", torch.ones(count, width)).long().numpy(), own.long().numpy()
    real = shown != 0
    firsts, lengths = real.argmax(axis=1)[:, None], real.sum(axis=1, keepdims=True)
    stretches = (np.arange(width) >= firsts) & (np.arange(width) < firsts + lengths)
    jumps = (np.diff(counted) != 1) & real[:, 1:] & real[:, :-1]
    if (shown != stretches).any() or not lengths.all() or jumps.any():
        return None
    tokens = {"input_ids": fetched["ids"].flatten(), "position_ids": own.flatten()}
    starts = firsts + width * np.arange(count)[:, None]
    samples = Samples(tokens, starts, lengths, {}, [count], np.ones(count), device=ids.device)
    return Rows(samples, real, not real.all(), bool(firsts.any()))


def flat_call(rows: Rows, layout: StepLayout, taken: Collection[int], insist: bool) -> Call | None:
    """None if it would save nothing. The flat row has none of the `taken` lengths."""
    samples, padded_size = rows.samples, rows.real.size
    trie = samples.trie if layout.shares and len(samples.lengths) > 1 else None
    ((_, (planned,)),) = plan_step([Pool(samples.lengths, samples.sizes, trie, padded_size=padded_size)], layout)
    length, lengths = planned.positions(1), samples.lengths[:, 0]
    if length > (1 - LEAST_SAVING) * padded_size and not insist:
        return None
    while length in taken:
        length += layout.rounding.kernel_multiple
    device, tokens = samples.device, int(lengths.sum())
    spans = Spans(lengths.tolist(), length - tokens + planned.shared, device, planned.trie)
    inner = backbone_inputs(samples, spans, ranges(samples.starts[:, 0], lengths), rows.real, lengths, 0)
    return Call(spans, inner, to_device(rows.real, device), tokens, planned.shared)


def labels_follow_padding(batch: Any) -> bool:
    """Whether any set of a batch's fields has a label on padding, or just after it."""
    found = []
    for name, labels in batch.items() if isinstance(batch, Mapping) else ():
        prefix = name.removesuffix("labels").removesuffix("completion_mask")
        mask: Any = batch.get(f"{prefix}attention_mask")
        if prefix != name and getattr(labels, "ndim", 0) == 2 and getattr(mask, "shape", None) == labels.shape:
            labelled, padding = labels != (IGNORE_INDEX if name.endswith("labels") else 0), mask == 0
            found += [(labelled & padding).any(), (labelled[:, 1:] & padding[:, :-1]).any()]
    return bool(found and torch.stack(found).any())
