"""Causal attention over all sequences of a flat row in one call of PyTorch's own FlashAttention kernel.

The operator is called directly because it is the same from torch 2.6 on, with grouped KV heads, windows and a backward
pass. Its public wrapper `varlen_attn` has all three only from 2.12, and may choose cuDNN, which plans for each shape.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...passes.spans import Spans
from ...private.of_torch import varlen_kernel
from ...samples.trie import Trie
from ..parts import compute_dtype

_TRIAL_LENGTHS = [37, 25, 150]
_TRIAL_SHARED = [0, 24, 20]
_TRIAL_TOLERANCE = 0.03


def has_varlen_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) and kernel_is_right(device)


def suits_kernel(query: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    head_size = query.shape[-1]
    return (
        compute_dtype(query) in (torch.float16, torch.bfloat16)
        and head_size == value.shape[-1] <= 256
        and head_size % 8 == 0
        and not 192 < head_size <= 224  # Only the largest GPUs have a backward pass for these.
        and not options.get("dropout")
        and options.get("position_bias") is None
    )


def attend_varlen(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, window: int | None, scale: float | None
) -> Tensor:
    """Takes [1, heads, tokens, size], and returns [1, tokens, heads, size]. A `window` includes the token itself."""
    dtype, longest = compute_dtype(query), (max(spans.lengths), spans.longest)
    key, value = spans.gathered(key.to(dtype)), spans.gathered(value.to(dtype))
    return attend_within(query, key, value, spans.cu_seq_lens(query.device), longest, window, scale)


def attend_within(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: tuple[Tensor, Tensor],
    longest: tuple[int, ...],
    window: int | None,
    scale: float | None,
) -> Tensor:
    """`bounds` and `longest` are of the queries and of the keys."""
    states = (each.to(compute_dtype(query))[0].transpose(0, 1).contiguous() for each in (query, key, value))
    reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    return varlen_kernel(*states, *bounds, *longest, 0.0, True, False, scale=scale, **reach)[0][None]


@cache
def kernel_is_right(device: torch.device, forks: bool = False) -> bool:
    """Tries the kernel on this build and GPU, with what the probe does not reach: a window, and gradients."""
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
        return [output.float(), *(each.float() for each in torch.autograd.grad(output.square().sum(), given))]

    with torch.enable_grad(), torch.autocast(device.type, enabled=False):
        query, key, value = (each.requires_grad_() for each in given)
        for window in (None, 16):
            keys, values = (each.float().repeat_interleave(2, dim=1) for each in (key, value))
            scores = (query.float() @ keys.mT * 0.1).where(visible & (distance < (window or spans.total)), -torch.inf)
            expected = with_gradients((scores.softmax(-1) @ values).transpose(1, 2))
            try:
                found = with_gradients(attend_varlen(query, key, value, spans, window, 0.1))
            except RuntimeError:  # A build without the kernel, or without one of its features.
                return False
            if not all((a - b).norm() <= _TRIAL_TOLERANCE * b.norm() for a, b in zip(found, expected, strict=True)):
                return False
    return True
