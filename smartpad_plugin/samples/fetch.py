"""Brings all that planning reads of some micro-batches to the CPU, with one wait for the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..device.copies import to_cpu


def fetch(batches: Sequence[Any], numbers: Sequence[Any] = ()) -> tuple[list[Any], list[Any]]:
    """Copies of the batches with their ids, labels, masks, positions and vectors on the CPU, and of `numbers`.

    Pixels and dense masks stay where they are.
    """
    copies = [dict(batch) if isinstance(batch, Mapping) else batch for batch in batches]
    by_place = dict(enumerate(numbers))
    fields = [(copy, name) for copy in copies if isinstance(copy, dict) for name in copy if _is_table(name, copy[name])]
    fields += [(by_place, place) for place in by_place if torch.is_tensor(by_place[place])]
    for (owner, key), tensor in zip(fields, to_cpu([owner[key] for owner, key in fields]), strict=True):
        owner[key] = tensor
    return copies, list(by_place.values())


def _is_table(name: str, value: Any) -> bool:
    if not torch.is_tensor(value) or value.ndim > 3 or value.requires_grad:
        return False
    return value.ndim < 2 or not value.is_floating_point() or str(name).endswith(("ids", "labels", "mask"))
