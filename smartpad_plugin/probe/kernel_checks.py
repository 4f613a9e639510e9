"""Tries PyTorch's variable-length kernel by itself."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..models.attention.varlen import attend_varlen
from ..passes.spans import Spans
from ..samples.trie import Trie
from .tolerances import VARLEN_KERNEL

_TRIAL_LENGTHS = [37, 25, 150]
_TRIAL_SHARED = [0, 24, 20]


def has_varlen_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) and kernel_is_right(device)


@cache
def kernel_is_right(device: torch.device, forks: bool = False) -> bool:
    """Tries the kernel on this build and GPU, with what the model's checks do not reach: a window, and gradients."""
    trie = Trie(np.arange(len(_TRIAL_LENGTHS)), np.array(_TRIAL_SHARED)) if forks else None
    spans, generator = Spans(_TRIAL_LENGTHS, 0, device, trie), torch.Generator().manual_seed(0)
    shapes = [(1, heads, spans.total, 64) for heads in (4, 2, 2)]
    given = [torch.randn(shape, generator=generator, device="cpu").to(device, torch.bfloat16) for shape in shapes]
    together = np.zeros((spans.total, spans.total), dtype=bool)
    for places in spans.places:
        together[np.ix_(places, places)] = True
    distance = spans.position_ids.T - spans.position_ids
    visible = torch.from_numpy(together).to(device) & (distance >= 0)

    def with_gradients(output: Tensor) -> list[Tensor]:
        return [output.float(), *(gradient.float() for gradient in torch.autograd.grad(output.square().sum(), given))]

    with torch.enable_grad(), torch.autocast(device.type, enabled=False):
        query, key, value = (state.requires_grad_() for state in given)
        for window in (None, 16):
            keys, values = (state.float().repeat_interleave(2, dim=1) for state in (key, value))
            scores = (query.float() @ keys.mT * 0.1).where(visible & (distance < (window or spans.total)), -torch.inf)
            expected = with_gradients((scores.softmax(-1) @ values).transpose(1, 2))
            try:
                found = with_gradients(attend_varlen(query, key, value, spans, window, 0.1))
            except RuntimeError:  # A build without the kernel, or without one of its features.
                return False
            if not all((a - b).norm() <= VARLEN_KERNEL * b.norm() for a, b in zip(found, expected, strict=True)):
                return False
    return True
