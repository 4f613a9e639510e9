"""Attention over a flattened row, at a cost of Σ length² and with no mask over the whole row.

It plugs into transformers' attention and mask interfaces. The mask function hands each layer a `SpanMask` in
place of a tensor, so the boundaries and the layer's window also reach a pass that checkpointing recomputes.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from ...passes.spans import Spans
from ...private.of_models import attending_with, attention_of
from ..parts import compute_dtype, in_groups_of, uses_flash_attention
from .bucketed import Buckets, for_each_head, takes_grouped_keys
from .ulysses import Attend, attend_across
from .varlen import attend_varlen, suits_kernel

_current: ContextVar[tuple[Spans, bool] | None] = ContextVar("smartpad_spans", default=None)


class SpanMask:
    """`sees` is the rule of a model that lays a pattern over the causal mask, as Gemma does for images."""

    def __init__(
        self, spans: Spans, window: int | None, varlen: bool, sees: Callable[..., Tensor] | None = None
    ) -> None:
        self.spans, self.varlen = spans, varlen and not sees
        self.window = window if window and window < spans.longest else None
        self.buckets = cache(partial(Buckets, spans, window=self.window, sees=sees))


@contextmanager
def attending_by_span(
    configs: Sequence[PretrainedConfig], spans: Spans, varlen: bool, makes_masks: bool = True
) -> Iterator[None]:
    """Switch these models' attention over, for a pass."""
    with ExitStack() as stack:
        if makes_masks:  # A backward pass makes none, and may end in another thread.
            stack.callback(_current.reset, _current.set((spans, varlen)))
        flash = {str(attention_of(config)) for config in configs if uses_flash_attention(config)}
        for name in flash if spans.forks or spans.has_media or spans.group else ():
            stack.enter_context(_flash_by_span(name, configs, spans))
        for config in configs:
            if (stock := str(attention_of(config))) in ("sdpa", "eager"):
                stack.enter_context(attending_with(config, _registered(stock)))
        yield


@contextmanager
def _flash_by_span(name: str, configs: Sequence[PretrainedConfig], spans: Spans) -> Iterator[None]:
    """transformers finds FlashAttention's kernel by the name in the config, so that name has to stay."""
    stock = ALL_ATTENTION_FUNCTIONS[name]

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kw: Any) -> Any:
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
    spans, varlen = current
    patterned = arguments.get("use_vmap") or spans.both_ways
    if patterned and (spans.forks or spans.group):
        raise NotImplementedError("the model lays a pattern of its own over the causal mask")
    return SpanMask(spans, arguments.get("local_size"), varlen, arguments["mask_function"] if patterned else None)


def _attend(
    stock: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Any]:
    # The model's own function still attends, so soft-capping and attention sinks behave as they do without smartpad.
    attend: Callable[..., tuple[Tensor, Any]] = (
        _eager_function(module) if stock == "eager" else ALL_ATTENTION_FUNCTIONS[stock]
    )
    if not isinstance(attention_mask, SpanMask):
        return attend(module, query, key, value, attention_mask, **options)
    mask, eager = attention_mask, stock == "eager"
    options.pop("position_ids", None)  # They are the flat row's. Axolotl's SDPA would find a pack's bounds in them.

    def in_rows(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
        if visible is not None or takes_grouped_keys(query.device):
            return attend(module, query, key, value, visible, **options)[0]
        with in_groups_of(module, 1):
            return attend(
                module, query, *(for_each_head(states, query.shape[1]) for states in (key, value)), None, **options
            )[0]

    def on_row(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if mask.varlen and not eager and suits_kernel(query, value, options):
            return attend_varlen(query, key, value, mask.spans, mask.window, options.get("scaling"))
        mask.spans.in_buckets = True
        buckets = mask.buckets(eager, query.shape[1] * query.shape[3])
        dtype = compute_dtype(query)  # Autocast would cast in each call, and after the copies into rows.
        return buckets.attend(in_rows, query.to(dtype), key.to(dtype), value.to(dtype), query.dtype if eager else dtype)

    return _across_ranks(mask.spans, module, on_row, query, key, value), None


def _across_ranks(spans: Spans, module: nn.Module, on_row: Attend, *states: Tensor) -> Tensor:
    return attend_across(spans.group, module, on_row, *states) if spans.group else on_row(*states)


def _eager_function(module: nn.Module) -> Any:
    """transformers keeps no registry of eager attention: each model's file has its own."""
    for cls in type(module).__mro__:
        if function := getattr(sys.modules[cls.__module__], "eager_attention_forward", None):
            return function
    raise NotImplementedError(f"{type(module).__name__} has no eager attention function")
