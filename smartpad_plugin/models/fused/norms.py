"""RMSNorm through torch's fused operator. A family of models is one entry."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from .stock import has_stock_forward

Norm = Callable[[Any, Tensor], Tensor]


def _like_llama(norm: Any, states: Tensor) -> Tensor:
    """With a weight of another type the result has the wider one, for which there is no kernel."""
    if states.dtype != norm.weight.dtype:
        return type(norm).forward(norm, states)
    return _fused(states, norm.weight, norm.variance_epsilon)


def _like_gemma(norm: Any, states: Tensor) -> Tensor:
    """In 16 bits, adding 1 would round a small weight away."""
    return _fused(states.float(), 1.0 + norm.weight.float(), norm.eps).type_as(states)


def _like_gemma4(norm: Any, states: Tensor) -> Tensor:
    weight = norm.weight if norm.with_scale else None
    if weight is not None and weight.dtype != states.dtype:
        return _fused(states.float(), weight.float(), norm.eps).type_as(states)
    return _fused(states, weight, norm.eps)


def _fused(states: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    with torch.autocast(states.device.type, enabled=False):  # Which would compute it on a copy in float32.
        return rms_norm(states, states.shape[-1:], weight, epsilon)


_FAMILIES: dict[str, Norm] = {
    "Llama Mistral Mistral3 Ministral Ministral3 Mixtral": _like_llama,
    "Qwen2 Qwen2Moe Qwen2VL Qwen2_5_VL Qwen3 Qwen3Moe Qwen3VLText Qwen3VLMoeText": _like_llama,
    "Gemma Gemma2 Gemma3 Qwen3_5 Qwen3_5Moe Qwen3Next": _like_gemma,
    "Gemma4": _like_gemma4,
}
NORMS = {f"{family}RMSNorm": norm for families, norm in _FAMILIES.items() for family in families.split()}


def fused_norm(module: nn.Module) -> Norm | None:
    """What may take the place of this module's `forward`."""
    cls = type(module)
    is_stock = cls.__name__ in NORMS and cls.__module__.startswith("transformers.models.") and has_stock_forward(module)
    return NORMS[cls.__name__] if is_stock else None
