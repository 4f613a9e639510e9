"""Attention over a flattened row, at a cost of Σ length² and with no mask over the whole row.

It plugs into transformers' attention and mask interfaces. The mask function hands each layer a `SpanMask` in
place of a tensor, so the boundaries and the layer's window also reach a pass that checkpointing recomputes.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from ..seams import swapped
from ..step.spans import Spans
from .parts import compute_dtype, uses_flash_attention
from .ulysses import Attend, attend_across
from .varlen import attend_varlen, suits_kernel

_current: ContextVar[tuple[Spans, bool, list[Any]] | None] = ContextVar("smartpad_spans", default=None)


class SpanMask:
    def __init__(self, spans: Spans, window: int | None, varlen: bool) -> None:
        self.spans = spans
        self.window = window if window and window < spans.longest else None
        self.varlen = varlen
        self._of_forks: dict[tuple[Any, ...], Tensor] = {}

    def for_span(self, length: int, additive: torch.dtype | None, device: torch.device) -> Tensor | None:
        """The mask within one sample. None lets SDPA use its causal kernel."""
        windowed = self.window is not None and self.window < length
        return self._make(length, length, additive, device) if additive or windowed else None

    def for_fork(self, queries: int, keys: int, additive: torch.dtype, device: torch.device) -> Tensor:
        """For the last `queries` tokens of a sample. All layers keep the same tensor for their backward pass."""
        if (key := (queries, keys, additive, device)) not in self._of_forks:
            self._of_forks[key] = self._make(*key)
        return self._of_forks[key]

    def _make(self, queries: int, keys: int, additive: torch.dtype | None, device: torch.device) -> Tensor:
        visible = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device).tril_(keys - queries)
        if self.window is not None:
            visible.triu_(keys - queries + 1 - self.window)
        return _as_mask(visible, additive)


class PatternMask:
    """For a model that lays a pattern over the causal mask, as Gemma does for images. `sees` is its rule."""

    def __init__(self, spans: Spans, sees: Callable[..., Tensor]) -> None:
        self.spans, self.varlen = spans, False
        self._sees = sees
        self._parts: dict[tuple[Any, ...], list[Tensor]] = {}

    def parts(self, additive: torch.dtype | None, device: torch.device) -> list[Tensor]:
        """The mask within each span. All layers keep the same tensors for their backward pass."""
        if (additive, device) not in self._parts:
            row = torch.arange(self.spans.total, device=self.spans.device)
            seen = (self._sees(row[0], row[0], own[:, None], own[None]) for own in row.split(self.spans.lengths))
            self._parts[additive, device] = [_as_mask(each[None, None].to(device), additive) for each in seen]
        return self._parts[additive, device]


def _as_mask(visible: Tensor, additive: torch.dtype | None) -> Tensor:
    if additive is None:
        return visible
    return torch.zeros_like(visible, dtype=additive).masked_fill_(~visible, torch.finfo(additive).min)


@contextmanager
def attending_by_span(configs: Sequence[Any], spans: Spans, varlen: bool) -> Iterator[Callable[[], bool]]:
    """Switch these models' attention over, for a pass. Yields what tells whether it ran in one kernel for the row."""
    masks: list[SpanMask | PatternMask] = []
    with ExitStack() as stack:
        stack.callback(_current.reset, _current.set((spans, varlen, masks)))
        flash = {config._attn_implementation for config in configs if uses_flash_attention(config)}
        for name in flash if spans.forks or spans.has_media or spans.group else ():
            stack.enter_context(_flash_by_span(name, configs, spans))
        for config in configs:
            if config._attn_implementation in ("sdpa", "eager"):
                stack.enter_context(swapped(config, _attn_implementation=_registered(config._attn_implementation)))
        yield lambda: all(mask.varlen for mask in masks)


@contextmanager
def _flash_by_span(name: str, configs: Sequence[Any], spans: Spans) -> Iterator[None]:
    """transformers finds FlashAttention's kernel by the name in the config, so that name has to stay."""
    stock = ALL_ATTENTION_FUNCTIONS[name]

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kw: Any) -> Any:
        of_text = type(module.config) in map(type, configs)  # A vision tower may have as many patches.
        if not of_text or not spans.is_row(len(key), key.shape[2]):
            return stock(module, query, key, value, *args, **kw)
        kw |= spans.flash_arguments(query.device) | ({"position_ids": None} if spans.group else {})

        def on_row(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return stock(module, query, spans.gathered(key), spans.gathered(value), *args, **kw)[0]

        return _across_ranks(spans, module, on_row, query, key, value), None

    ALL_ATTENTION_FUNCTIONS[name] = attend
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS[name]
        if ALL_ATTENTION_FUNCTIONS.get(name) is not stock:  # It was itself set over the registered one.
            ALL_ATTENTION_FUNCTIONS[name] = stock


@cache
def _registered(stock: str) -> str:
    name = f"smartpad_{stock}"
    AttentionInterface.register(name, partial(_attend, stock))
    AttentionMaskInterface.register(name, partial(_mask, stock))
    return name


def _mask(stock: str, **arguments: Any) -> Any:
    current = _current.get()
    if current is None or not current[0].is_row(arguments["batch_size"], arguments["kv_length"]):
        return ALL_MASK_ATTENTION_FUNCTIONS[stock](**arguments)
    spans, varlen, masks = current
    patterned = arguments.get("use_vmap") or spans.both_ways
    if patterned and (spans.forks or spans.group):
        raise NotImplementedError("the model lays a pattern of its own over the causal mask")
    window = arguments.get("local_size")
    masks.append(PatternMask(spans, arguments["mask_function"]) if patterned else SpanMask(spans, window, varlen))
    return masks[-1]


def _attend(
    stock: str, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Any]:
    # Each sample goes through the function that the model would have used, so grouped KV heads, soft-capping
    # and attention sinks behave as they do without smartpad.
    attend: Callable[..., tuple[Tensor, Any]] = (
        _eager_function(module) if stock == "eager" else ALL_ATTENTION_FUNCTIONS[stock]
    )
    if not isinstance(attention_mask, SpanMask | PatternMask):
        return attend(module, query, key, value, attention_mask, **options)
    on_row = partial(_attend_row, stock, partial(attend, module, **options), attention_mask, options)
    return _across_ranks(attention_mask.spans, module, on_row, query, key, value), None


def _across_ranks(spans: Spans, module: Any, on_row: Attend, *states: Tensor) -> Tensor:
    return attend_across(spans.group, module, on_row, *states) if spans.group else on_row(*states)


def _attend_row(
    stock: str, attend: Callable[..., Any], mask: SpanMask | PatternMask, options: dict[str, Any], *states: Tensor
) -> Tensor:
    spans, (query, key, value) = mask.spans, states
    if isinstance(mask, SpanMask) and mask.varlen and stock == "sdpa" and suits_kernel(query, value, options):
        return attend_varlen(query, key, value, spans, mask.window, options.get("scaling"))

    mask.varlen = False
    additive = query.dtype if stock == "eager" else None

    def in_span(index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if isinstance(mask, PatternMask):
            visible = mask.parts(additive or compute_dtype(query), query.device)[index]
            return attend(query, key, value, visible)[0]
        own, keys = query.shape[2], key.shape[2]
        if 2 * own <= keys or (additive and own < keys):
            visible = mask.for_fork(own, keys, additive or compute_dtype(query), query.device)
            return attend(query, key, value, visible)[0]
        # A mask makes SDPA compute every score. After a short start, its causal kernel is cheaper even on idle queries.
        query = torch.nn.functional.pad(query, (0, 0, keys - own, 0)) if own < keys else query
        output = attend(query, key, value, mask.for_span(keys, additive, query.device))[0]
        return output[:, keys - own :] if own < keys else output

    keys, values = (_split(spans.gathered(each), spans.key_lengths) for each in (key, value))
    with without_cudnn():
        return torch.cat(list(map(in_span, count(), _split(query, spans.lengths), keys, values)), dim=1)


def _split(states: Tensor, lengths: list[int]) -> list[Tensor]:
    """By token, before the heads: the gradients then join in the memory order that the projections expect."""
    return [part.transpose(1, 2) for part in states.transpose(1, 2).split(lengths, dim=1)]


def _eager_function(module: Any) -> Any:
    """transformers keeps no registry of eager attention: each model's file has its own."""
    for cls in type(module).__mro__:
        if function := getattr(sys.modules[cls.__module__], "eager_attention_forward", None):
            return function
    raise NotImplementedError(f"{type(module).__name__} has no eager attention function")


@contextmanager
def without_cudnn() -> Iterator[None]:
    """cuDNN plans anew for each length, and nearly every sample has another."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)
