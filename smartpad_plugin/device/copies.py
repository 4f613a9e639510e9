"""Copies small tables between the CPU and a device, waiting for that device as seldom as is safe."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

CPU = torch.device("cpu")


def to_device(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Only CUDA and ROCm are known to have read the source when a copy returns. MPS may read it after it is freed."""
    source = values if isinstance(values, Tensor) else torch.from_numpy(values)
    return source.to(device, non_blocking=device.type == "cuda")


def to_cpu(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Waits once for each device that holds any of them. Those on the CPU are returned as they are."""
    fetched = list(tensors)
    for device in {tensor.device for tensor in tensors} - {CPU}:
        own = {place: tensor for place, tensor in enumerate(tensors) if tensor.device == device}
        joined = torch.cat([tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in own.values()])
        parts = joined.cpu().split([tensor.nbytes for tensor in own.values()])
        for (place, tensor), part in zip(own.items(), parts, strict=True):
            fetched[place] = part.clone().view(tensor.dtype).view(tensor.shape)  # A clone is aligned for any type.
    return fetched
