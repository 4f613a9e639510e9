"""Small collectives. In a single process, each gives back what it got."""

from collections.abc import Sequence
from datetime import timedelta
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ..private.of_torch import store
from .copies import to_device

T = TypeVar("T")


def all_reduce_max(device: torch.device, values: Sequence[int]) -> Sequence[int]:
    """The highest value that any rank has for each entry. Collective."""
    if not (dist.is_available() and dist.is_initialized()):
        return values
    tensor = to_device(np.array(values, dtype=np.int64), device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return list(tensor.tolist())


def has_peers() -> bool:
    return bool(dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


def from_every_rank(value: T) -> list[T]:
    if not has_peers():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def appear(keys: list[str], seconds: int) -> bool:
    """Whether these keys come to be in the ranks' key-value store within that time."""
    try:
        store().wait(keys, timedelta(seconds=seconds))
    except RuntimeError:
        return False
    return True
