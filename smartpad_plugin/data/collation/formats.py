"""How one trainer needs its batches: the side, positions, a full count of rows, and how much may change."""

from collections.abc import MutableMapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ...patching import patch_attr
from ...planning.rounding import Rounding
from ...planning.side import Side
from .fields import IGNORE_INDEX, is_not_text

Batch = MutableMapping[str, Any]


@dataclass(frozen=True)
class BatchFormat:
    side: Side | None = None
    """None follows the tokenizer."""
    positions: bool = False
    """Supply `position_ids` that skip left padding."""
    rows: int | None = None
    """Fill a short batch up to this many rows, with rows that have no labels."""
    at_end: bool = False
    """Align by padding after the last token, on whichever side the collator pads."""
    opaque: bool = False
    """The collator may rely on its tokenizer's side, so only its result is turned."""
    kept: Rounding | None = None
    """If given, the batch stays as the host's collator makes it, but for this rounding."""
    required: Rounding | None = None
    """If given, a batch with a field that is not understood is `kept` under this rounding."""
    pad_id: int | None = None
    """For aligning, in place of the collator's and the tokenizer's."""
    is_frugal: bool = True
    """Whether soft rules add only a little. Not where samples are laid out anew, nor under `batching: host`."""

    def setting_side(self, tokenizer: Any) -> AbstractContextManager[None]:
        """Collators read the side from their tokenizer, which is saved with the model and must not keep ours."""
        stays = self.side is None or self.opaque or getattr(tokenizer, "padding_side", None) in (None, self.side)
        return nullcontext() if stays else patch_attr(tokenizer, padding_side=self.side)

    def move_padding(self, batch: Batch) -> None:
        """For collators that ignore their tokenizer's side."""
        mask = plain_mask(batch)
        if self.side is None or mask is None or bool(mask[:, 0 if self.side == "right" else -1].all()):
            return
        order = ((mask == 0) if self.side == "right" else (mask != 0)).byte().argsort(dim=1, stable=True)
        for name, value in per_token(batch):
            batch[name] = value.gather(-1, order.expand_as(value))

    def finish(self, batch: Batch, samples: int) -> None:
        if self.positions and _is_one_set(batch):
            _supply_positions(batch)
        if self.rows and "labels" in batch and _is_one_set(batch) and len(batch["input_ids"]) == samples < self.rows:
            _fill_rows(batch, self.rows - samples)


def _is_one_set(batch: Batch) -> bool:
    return [name for name in batch if name.endswith("input_ids")] == ["input_ids"]


def plain_mask(batch: Batch) -> torch.Tensor | None:
    mask: Any = batch.get("attention_mask")
    return mask if torch.is_tensor(mask) and mask.ndim == 2 and mask.numel() and _is_one_set(batch) else None


def per_token(batch: Batch) -> list[tuple[str, torch.Tensor]]:
    shape = batch["input_ids"].shape
    return [
        (name, value)
        for name, value in batch.items()
        if torch.is_tensor(value) and value.shape[-2:] == shape and not is_not_text(name)
    ]


def _supply_positions(batch: Batch) -> None:
    ids, mask = batch["input_ids"], plain_mask(batch)
    if batch.get("position_ids") is not None:
        return
    columns = torch.arange(ids.shape[1]).repeat(len(ids), 1)
    first = torch.zeros_like(columns) if mask is None else (mask != 0).byte().argmax(1, keepdim=True)
    batch["position_ids"] = torch.where(columns < first, columns, columns - first)
    labels: Any = batch.get("labels")
    if torch.is_tensor(labels) and labels.shape == ids.shape:
        # A sample's first token has nothing to be predicted from, and left padding must not change that.
        batch["labels"] = labels.masked_fill((columns == first) & (first > 0), IGNORE_INDEX)


def _fill_rows(batch: Batch, extra: int) -> None:
    # Copies of a real row, because a row that is all padding gives NaN in some attention kernels.
    for name, value in per_token(batch):
        filler = value[..., :1, :].repeat_interleave(extra, dim=-2)
        batch[name] = torch.cat([value, filler.fill_(IGNORE_INDEX) if name.endswith("labels") else filler], dim=-2)
