"""Aligns a batch that another collator has built."""

from collections.abc import MutableMapping
from typing import Any

import torch

from ...planning.rounding import Rounding
from .fields import fill_value, is_not_text, sets_of
from .survey import Fills

Batch = MutableMapping[str, Any]


def align_batch(
    batch: Batch,
    rounding: Rounding,
    pad_id: int,
    pad_type_id: int,
    left: bool | None,
    fills: Fills | None = None,
    is_frugal: bool = True,
) -> None:
    """Pad every set of per-token tensors in place: the main one, and those with a prefix such as `kl_`.

    `left` is the side for a batch that has no padding yet. None pads every batch at its end. A field that `fills`
    does not name is padded if it is as wide as the ids.
    """
    for value in batch.values():
        if isinstance(value, MutableMapping):  # MiniCPM-V nests its inputs.
            align_batch(value, rounding, pad_id, pad_type_id, left, is_frugal=is_frugal)
    for prefix, fields in sets_of(batch).items():
        own = {name: fill_value(name, pad_id, pad_type_id) for name in ("attention_mask", *fields)}
        values = {name: (fills or {}).get(prefix + name, fill) for name, fill in own.items()}
        if "decoder_input_ids" in batch:
            values["labels"] = None
        for name, value in _align(fields, rounding, values, left, is_frugal).items():
            batch[prefix + name] = value


def is_aligned(batch: Batch, rounding: Rounding) -> bool:
    lengths = (fields["input_ids"].shape[1] for fields in sets_of(batch).values())
    return all(rounding.length(length) == length for length in lengths)


def _align(
    fields: dict[str, Any], rounding: Rounding, fills: Fills, side: bool | None, is_frugal: bool
) -> dict[str, Any]:
    rows, length = fields["input_ids"].shape
    if rounding.length(length) == length:
        return {}
    if not (extra := rounding.batch_length(length, _is_full(fields), is_frugal) - length):
        return {}
    if "attention_mask" not in fields and "position_ids" not in fields:
        fields["attention_mask"] = torch.ones_like(fields["input_ids"])
    left = side is not None and _pads_left(fields.get("attention_mask"), side)

    padded = _extend_varlen(fields, length, extra)
    for name, value in fields.items():
        if not torch.is_tensor(value) or is_not_text(name) or (fill := fills[name]) is None:
            continue
        if name == "position_ids" and value.shape[-1] == length:
            # The tail counts up, so that it reads as one sequence and not as many of one token.
            tail = torch.arange(extra, dtype=value.dtype, device=value.device).expand(*value.shape[:-1], extra)
            padded[name] = _join(value, tail, -1, left)
        elif name == "attention_mask" and value.ndim == 4:
            padded[name] = _pad_square_mask(value, extra, left)
        elif value.shape[:2] == (rows, length):
            fill = int(value.max()) + 1 if name == "seq_idx" else fill
            fill = 1 if name == "attention_mask" and _is_unmasked_pack(fields) else fill
            padded[name] = _join(value, value.new_full((rows, extra, *value.shape[2:]), fill), 1, left)
    return padded


def _is_full(fields: dict[str, Any]) -> bool:
    """Whether each row is one sample without padding, so that attention needs no mask."""
    mask, positions = fields.get("attention_mask"), fields.get("position_ids")
    if mask is None:
        return positions is None or bool((positions[..., 1:] != 0).all())
    return mask.ndim == 2 and bool((mask == 1).all())


def _is_unmasked_pack(fields: dict[str, Any]) -> bool:
    """FlashAttention keeps the samples of a row apart only while its mask has no 0."""
    positions, mask = fields.get("position_ids"), fields["attention_mask"]
    return positions is not None and bool((mask == 1).all() and (positions[..., 1:] == 0).any())


def _pads_left(mask: torch.Tensor | None, default: bool) -> bool:
    """Follow the padding that the batch already has. Packed rows, which have no mask, grow at the end."""
    if mask is None:
        return False
    if mask.ndim == 2 and bool(mask[:, 0].all()) != bool(mask[:, -1].all()):
        return bool(mask[:, -1].all())
    return default


def _join(value: torch.Tensor, padding: torch.Tensor, axis: int, left: bool) -> torch.Tensor:
    return torch.cat([padding, value] if left else [value, padding], dim=axis)


def _pad_square_mask(mask: torch.Tensor, extra: int, left: bool) -> torch.Tensor:
    additive = mask.is_floating_point()
    hidden, visible = (torch.finfo(mask.dtype).min, 0.0) if additive else (0, 1)
    padded = torch.nn.functional.pad(mask, (extra, 0) * 2 if left else (0, extra) * 2, value=hidden)
    # Padding attends to itself, because a row with nothing to attend to gives NaN in some kernels.
    diagonal = padded.diagonal(dim1=-2, dim2=-1)
    (diagonal[..., :extra] if left else diagonal[..., -extra:]).fill_(visible)
    return padded


def _extend_varlen(fields: dict[str, Any], length: int, extra: int) -> dict[str, Any]:
    """Describe the padding to FlashAttention as one more sequence at the end of each row."""
    extended: dict[str, Any] = {}
    for side in "qk":
        if (bounds := fields.get(f"cu_seq_lens_{side}")) is None:
            continue
        rows = len(fields["input_ids"])
        moved = bounds[1:] + (bounds[1:] - 1) // length * extra
        row_ends = torch.arange(rows + 1, dtype=bounds.dtype, device=bounds.device) * (length + extra)
        extended[f"cu_seq_lens_{side}"] = torch.cat([moved, row_ends]).sort().values
        extended[f"max_length_{side}"] = max(int(fields.get(f"max_length_{side}", length)), extra)
    return extended
