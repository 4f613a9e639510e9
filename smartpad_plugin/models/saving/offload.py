"""Keeps a checkpointed layer's input in pinned host RAM until the backward pass needs it.

The copies are on the stream that computes. On another one they could overlap with the arithmetic, but the allocator
could then not reuse a layer's memory while the CPU runs ahead.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

# torch rounds a pinned block up to a power of two, and keeps it for later. Blocks of one size serve every length.
_BLOCK_BYTES = 1 << 24


class _InHostRam(NamedTuple):
    blocks: list[Tensor]
    shape: torch.Size
    device: torch.device


def pinned_bytes(size: int) -> int:
    """What an input of this size takes of the host's RAM."""
    blocks, rest = divmod(size, _BLOCK_BYTES)
    return blocks * _BLOCK_BYTES + (1 << (rest - 1).bit_length() if rest else 0)


@contextmanager
def offloading(states: Tensor) -> Iterator[None]:
    """Around the checkpoint that saves `states`."""
    wanted = id(states)  # The hooks outlive the block, and must not hold the tensor.

    def pack(tensor: Tensor) -> Tensor | _InHostRam:
        return _to_host(tensor) if id(tensor) == wanted else tensor.detach()

    with saved_tensors_hooks(pack, _to_device):
        yield


def _to_host(tensor: Tensor) -> _InHostRam:
    parts = tensor.detach().flatten().split(_BLOCK_BYTES // tensor.itemsize)
    blocks = [torch.empty(len(part), dtype=part.dtype, device="cpu", pin_memory=not part.is_cpu) for part in parts]
    for block, part in zip(blocks, parts, strict=True):
        block.copy_(part, non_blocking=True)
    return _InHostRam(blocks, tensor.shape, tensor.device)


def _to_device(saved: Tensor | _InHostRam) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    tensor = torch.empty(saved.shape, dtype=saved.blocks[0].dtype, device=saved.device)
    for part, block in zip(tensor.view(-1).split(len(saved.blocks[0])), saved.blocks, strict=True):
        part.copy_(block, non_blocking=True)
    return tensor
