"""Copies small tables between the CPU and a device, waiting for that device as seldom as is safe."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

CPU = torch.device("cpu")


def to_device(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Only on CUDA and ROCm does it not wait. MPS could read the source after that has been freed."""
    source = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if device.type == "cuda" and source.is_cpu:  # From pageable memory, a large copy would wait all the same.
        return source.contiguous().pin_memory().to(device, non_blocking=True)
    return source.to(device)


def to_cpu(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Waits once for each device that holds any of them. Those on the CPU are returned as they are."""
    fetched = list(tensors)
    for device in {tensor.device for tensor in tensors} - {CPU}:
        own = {place: tensor for place, tensor in enumerate(tensors) if tensor.device == device}
        joined = torch.cat([_bytes_of(tensor) for tensor in own.values()])
        parts = joined.cpu().split([tensor.nbytes for tensor in own.values()])
        for (place, tensor), part in zip(own.items(), parts, strict=True):
            fetched[place] = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
            _bytes_of(fetched[place]).copy_(part)
    return fetched


def _bytes_of(tensor: Tensor) -> Tensor:
    """A tensor with at most one element counts as contiguous whatever its strides, so they are set anew."""
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
