"""Causal attention over all sequences of a flat row in one call of PyTorch's own FlashAttention kernel.

The operator is called directly because it is the same from torch 2.6 on, with grouped KV heads, windows and a backward
pass. Its public wrapper `varlen_attn` has all three only from 2.12, and may choose cuDNN, which plans for each shape.
"""

from typing import Any

import torch
from torch import Tensor

from ...passes.spans import Spans
from ...private.of_torch import varlen_kernel
from ..parts import compute_dtype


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
    states = (state.to(compute_dtype(query))[0].transpose(0, 1).contiguous() for state in (query, key, value))
    reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    return varlen_kernel(*states, *bounds, *longest, 0.0, True, False, scale=scale, **reach)[0][None]
