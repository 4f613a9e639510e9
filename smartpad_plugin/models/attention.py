"""Attention over a flattened row, at a cost of Σ length² and with no mask over the whole row.

It plugs into transformers' attention and mask interfaces. The mask function hands each layer a `SpanMask` in
place of a tensor, so the boundaries and the layer's window also reach a pass that checkpointing recomputes.
"""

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
from .varlen import attend_varlen, suits_kernel

WRAPPED = ("sdpa", "eager")

_current: ContextVar[tuple[Spans, bool] | None] = ContextVar("smartpad_spans", default=None)


class SpanMask:
    def __init__(self, spans: Spans, window: int | None, varlen: bool) -> None:
        self.spans = spans
        self.window = window if window and window < spans.longest else None
        self.varlen = varlen

    def for_span(self, length: int, additive: torch.dtype | None, device: torch.device) -> torch.Tensor | None:
        """The mask within one sample. None lets SDPA use its causal kernel."""
        windowed = self.window is not None and self.window < length
        if additive is None and not windowed:
            return None
        visible = torch.ones(1, 1, length, length, dtype=torch.bool, device=device).tril_()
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
    mask = attention_mask
    if mask.varlen and stock == "sdpa" and suits_kernel(query, value, options):
        return attend_varlen(query, key, value, mask.spans, mask.window, options.get("scaling")), None

    lengths, mask.spans.attended_in_turn = mask.spans.lengths, True
    additive = query.dtype if stock == "eager" else None
    # Split by token, before the heads: the gradients then join in the memory order that the projections expect.
    parts = (states.transpose(1, 2).split(lengths, dim=1) for states in (query, key, value))
    with _without_cudnn():
        outputs = [
            attend(module, *(x.transpose(1, 2) for x in qkv), mask.for_span(length, additive, query.device), **options)[
                0
            ]
            for length, *qkv in zip(lengths, *parts, strict=True)
        ]
    return torch.cat(outputs, dim=1), None


def _eager_function(module: Any) -> Any:
    """transformers keeps no registry of eager attention: each model's file has its own."""
    for cls in type(module).__mro__:
        if function := getattr(sys.modules[cls.__module__], "eager_attention_forward", None):
            return function
    raise NotImplementedError(f"{type(module).__name__} has no eager attention function")


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN plans anew for each length, and nearly every sample has another."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)
