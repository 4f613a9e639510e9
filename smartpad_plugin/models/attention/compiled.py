"""Attention over a flat row inside a compiled model.

A compiler would specialise on a list of lengths, and does not notice hooks. So the boundaries arrive among the model's
inputs, as a tensor whose shape never changes, and only a kernel or an operator that is opaque to the compiler reads it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, lru_cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface

from ...passes.spans import Spans
from ...planning.rounding import round_up
from ...private.of_models import attending_with
from ..parts import compute_dtype, uses_flash_attention
from .bucketed import Buckets, for_each_head, takes_grouped_keys
from .varlen import attend_within, suits_kernel


@contextmanager
def attending_within_bounds(
    inputs: dict[str, Any], spans: Spans, config: PretrainedConfig, varlen: bool, most_samples: int
) -> Iterator[None]:
    """Adds the bounds to `inputs`. They end in empty sequences, and the longest sample is given as the whole row."""
    own = spans.cu_seq_lens(spans.device)[0]
    bounds = nn.functional.pad(own, (0, round_up(len(own), most_samples + 2) - len(own)), value=spans.total)
    inputs.update(cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, max_length_q=spans.total, max_length_k=spans.total)
    if flash := uses_flash_attention(config):
        del inputs["attention_mask"]
    with nullcontext() if flash else attending_with(config, _registered(varlen)):
        yield


@cache
def _registered(varlen: bool) -> str:
    name = f"smartpad_compiled_{'varlen' if varlen else 'in_buckets'}"
    AttentionInterface.register(name, _attend_by_kernel if varlen else _attend_in_buckets)
    AttentionMaskInterface.register(name, _window)
    return name


def _window(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Tensor:
    """In place of a mask, each layer gets an empty tensor that is as long as its window."""
    if use_vmap:
        raise NotImplementedError("the model lays a pattern of its own over the causal mask")
    return torch.empty(local_size or 0, 0)


def _attend_by_kernel(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **kw: Any
) -> tuple[Tensor, None]:
    if not suits_kernel(query, value, kw):
        return _attend_in_buckets(module, query, key, value, attention_mask, **kw)
    bounds, window = kw["cu_seq_lens_q"].to(query.device), attention_mask.shape[0] or None
    return attend_within(query, key, value, (bounds, bounds), (query.shape[2],) * 2, window, kw.get("scaling")), None


def _attend_in_buckets(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **kw: Any
) -> tuple[Tensor, None]:
    states = (state.to(compute_dtype(query)) for state in (query, key, value))
    return _in_buckets(*states, kw["cu_seq_lens_q"], attention_mask.shape[0], kw.get("scaling")), None


def _lengths(bounds: Tensor) -> tuple[int, ...]:
    return tuple(end - start for start, end in pairwise(bounds.tolist()) if end > start)


@lru_cache(maxsize=2)  # A model's layers have up to two kinds of window.
def _buckets(lengths: tuple[int, ...], window: int, device: torch.device) -> Buckets:
    return Buckets(Spans(list(lengths), 0, device), eager=False, width=0, window=window)


def _attend(bounds: Tensor, window: int, scale: float | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    def in_rows(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        attend = nn.functional.scaled_dot_product_attention
        if not takes_grouped_keys(query.device):
            key, value = (for_each_head(states, query.shape[1]) for states in (key, value))
        return attend(query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True).transpose(1, 2)

    with torch.autocast(query.device.type, enabled=False):
        return _buckets(_lengths(bounds), window, query.device).attend(in_rows, query, key, value, query.dtype)


@torch.library.custom_op("smartpad::attend", mutates_args=())
def _in_buckets(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, window: int, scale: float | None) -> Tensor:
    return _attend(bounds, window, scale, query, key, value).contiguous()


@torch.library.custom_op("smartpad::attend_backward", mutates_args=())
def _in_buckets_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, window: int, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes the attention again, since an opaque operator keeps no graph."""
    to_query, to_key, to_value = torch.func.vjp(partial(_attend, bounds, window, scale), query, key, value)[1](gradient)
    return to_query.contiguous(), to_key.contiguous(), to_value.contiguous()


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *_in_buckets_backward(gradient, *ctx.saved_tensors, *ctx.options), None, None, None


_in_buckets.register_fake(
    lambda query, _, value, *__: query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])
)
_in_buckets_backward.register_fake(lambda _, *given: tuple(tensor.new_empty(tensor.shape) for tensor in given[:3]))
_in_buckets.register_autograd(_backward, setup_context=_keep)
