"""Attention over a flattened row, at a cost of Σ length² and with no mask over the whole row.

It plugs into transformers' attention and mask interfaces. The mask function hands each layer a `SpanMask` in
place of a tensor, so the boundaries and the layer's window also reach a pass that checkpointing recomputes.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from ..step.spans import Spans

WRAPPED = ("sdpa", "eager")

_current: ContextVar[tuple[Spans, bool] | None] = ContextVar("smartpad_spans", default=None)


class SpanMask:
    def __init__(self, spans: Spans, window: int | None, varlen: bool) -> None:
        self.spans = spans
        self.window = window if window and window < spans.longest else None
        self.varlen = varlen

    def for_span(self, length: int, additive: torch.dtype | None) -> torch.Tensor | None:
        """The mask within one sample. None lets SDPA use its causal kernel."""
        windowed = self.window is not None and self.window < length
        if additive is None and not windowed:
            return None
        visible = torch.ones(1, 1, length, length, dtype=torch.bool, device=self.spans.device).tril_()
        if self.window is not None:
            visible.triu_(1 - self.window)
        if additive is None:
            return visible
        return torch.zeros_like(visible, dtype=additive).masked_fill_(~visible, torch.finfo(additive).min)


@contextmanager
def attending_by_span(configs: Sequence[Any], spans: Spans, varlen: bool) -> Iterator[None]:
    """Switch these models' attention over, for a forward pass and its backward pass."""
    before = [(config, config._attn_implementation) for config in configs if config._attn_implementation in WRAPPED]
    token = _current.set((spans, varlen))
    try:
        for config, name in before:
            config._attn_implementation = _registered(name)
        yield
    finally:
        for config, name in before:
            config._attn_implementation = name
        _current.reset(token)


def has_varlen_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and _varlen_attn() is not None and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _registered(stock: str) -> str:
    name = f"smartpad_{stock}"
    AttentionInterface.register(name, partial(_attend, stock))
    AttentionMaskInterface.register(name, partial(_mask, stock))
    return name


def _mask(stock: str, **arguments: Any) -> Any:
    current = _current.get()
    if current is None or (arguments["batch_size"], arguments["kv_length"]) != (1, current[0].total):
        return ALL_MASK_ATTENTION_FUNCTIONS[stock](**arguments)
    if arguments.get("use_vmap"):
        raise NotImplementedError("the model lays a pattern of its own over the causal mask")
    return SpanMask(current[0], arguments.get("local_size"), current[1])


def _attend(
    stock: str,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[torch.Tensor, Any]:
    # Each sample goes through the function that the model would have used, so grouped KV heads, soft-capping
    # and attention sinks behave as they do without smartpad.
    attend: Callable[..., tuple[torch.Tensor, Any]] = (
        _eager_function(module) if stock == "eager" else ALL_ATTENTION_FUNCTIONS[stock]
    )
    if not isinstance(attention_mask, SpanMask):
        return attend(module, query, key, value, attention_mask, **options)
    if attention_mask.varlen and stock == "sdpa" and _suits_varlen(query, value, options):
        return _attend_varlen(query, key, value, attention_mask, options.get("scaling")), None

    lengths = attention_mask.spans.lengths
    additive = query.dtype if stock == "eager" else None
    # Split by token, before the heads: the gradients then join in the memory order that the projections expect.
    parts = (states.transpose(1, 2).split(lengths, dim=1) for states in (query, key, value))
    outputs = [
        attend(module, *(x.transpose(1, 2) for x in qkv), attention_mask.for_span(length, additive), **options)[0]
        for length, *qkv in zip(lengths, *parts, strict=True)
    ]
    return torch.cat(outputs, dim=1), None


def _eager_function(module: Any) -> Any:
    """transformers keeps no registry of eager attention: each model's file has its own."""
    for cls in type(module).__mro__:
        if function := getattr(sys.modules[cls.__module__], "eager_attention_forward", None):
            return function
    raise NotImplementedError(f"{type(module).__name__} has no eager attention function")


@cache
def _varlen_attn() -> Any:
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    wanted = {"scale", "window_size", "enable_gqa"}
    return varlen_attn if wanted <= inspect.signature(varlen_attn).parameters.keys() else None


def _compute_dtype(query: torch.Tensor) -> torch.dtype:
    kind = query.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype


def _suits_varlen(query: torch.Tensor, value: torch.Tensor, options: dict[str, Any]) -> bool:
    head_size = query.shape[-1]
    return (
        _compute_dtype(query) in (torch.float16, torch.bfloat16)
        and head_size == value.shape[-1] <= 256
        and head_size % 8 == 0
        and not options.get("dropout")
        and options.get("position_bias") is None
    )


def _attend_varlen(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: SpanMask, scale: float | None
) -> torch.Tensor:
    dtype, spans = _compute_dtype(query), mask.spans
    output = _varlen_attn()(
        *(states[0].transpose(0, 1).to(dtype).contiguous() for states in (query, key, value)),
        spans.cu_seq_lens,
        spans.cu_seq_lens,
        spans.longest,
        spans.longest,
        scale=scale,
        window_size=(-1 if mask.window is None else mask.window - 1, 0),
        enable_gqa=key.shape[1] != query.shape[1],
    )
    return output[None]
