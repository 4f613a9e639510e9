"""TRL's ORPO and CPO trainers keep the two sides of their pairs in fields of their own, each padded by itself."""

from collections.abc import Mapping
from typing import Any

import torch

from ..data.collation.fields import fill_value

_SIDES = ("chosen", "rejected")
_FIELDS = ("input_ids", "attention_mask", "labels")
_NAMES = {f"{side}_{field}" for side in _SIDES for field in _FIELDS}
_ONLY_FOR_GENERATION = {"prompt_input_ids", "prompt_attention_mask"}


def has_sides(batch: Any) -> bool:
    tensors = {name for name, value in batch.items() if torch.is_tensor(value)} if isinstance(batch, Mapping) else set()
    return tensors - _ONLY_FOR_GENERATION == _NAMES


def joined(batch: Any) -> Any:
    """All chosen rows, then all rejected ones, as the trainer itself joins them. Any other batch stays as it is."""
    if not has_sides(batch):
        return batch
    width = max(batch[name].shape[-1] for name in _NAMES)

    def padded(side: str, field: str) -> torch.Tensor:
        rows = batch[f"{side}_{field}"]
        return torch.nn.functional.pad(rows, (0, width - rows.shape[-1]), value=fill_value(field, 0))

    return {field: torch.cat([padded(side, field) for side in _SIDES]) for field in _FIELDS}


def by_side(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `joined`."""
    halves = {field: zip(_SIDES, inputs[field].chunk(2), strict=True) for field in _FIELDS}
    others = {name: value for name, value in inputs.items() if name not in _FIELDS}
    return others | {f"{side}_{field}": rows for field, both in halves.items() for side, rows in both}
