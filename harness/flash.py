"""FlashAttention needs a GPU. A stand-in for its package goes under transformers' real wrapper."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from transformers import AttentionInterface
from transformers import modeling_flash_attention_utils as wrapper

FLASH = "flash_attention_3"


def attend_between(
    cu_q: Any,
    cu_k: Any,
    query: Any,
    key: Any,
    value: Any,
    window: Any = None,
    scale: Any = None,
    from_top: bool = False,
) -> torch.Tensor:
    """For [tokens, heads, size], written from the kernels' documentation: causal from each sequence's bottom right."""
    outputs = []
    for own, keys, values in zip(
        query.split(cu_q.diff().tolist()), *(each.split(cu_k.diff().tolist()) for each in (key, value)), strict=True
    ):
        distance = (torch.arange(len(own)) + (0 if from_top else len(keys) - len(own)))[:, None] - torch.arange(
            len(keys)
        )
        visible = (distance >= 0) & (distance <= (window or len(keys)))
        heads_first = (states.transpose(0, 1)[None] for states in (own, keys, values))
        output = torch.nn.functional.scaled_dot_product_attention(*heads_first, visible, scale=scale, enable_gqa=True)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


@contextmanager
def standing_in_for_flash() -> Iterator[SimpleNamespace]:
    """Yields the `calls` with boundaries, as numbers of queries and keys, and the `faults` to give `attend_between`."""
    seen = SimpleNamespace(calls=[], faults={})

    def varlen_func(
        q: Any,
        k: Any,
        v: Any,
        cu_seqlens_q: Any,
        cu_seqlens_k: Any,
        max_seqlen_q: int,
        max_seqlen_k: int,
        causal: bool,
        softmax_scale: Any,
        window_size: Any = (None, 0),
    ) -> torch.Tensor:
        assert (cu_seqlens_q.dtype, causal) == (torch.int32, True)
        longest = cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max()
        assert (max_seqlen_q, max_seqlen_k) in (longest, (len(q), len(k)))
        seen.calls.append((len(q), len(k)))
        return attend_between(cu_seqlens_q, cu_seqlens_k, q, k, v, window_size[0], softmax_scale, **seen.faults)

    def func(q: Any, k: Any, v: Any, softmax_scale: Any, window_size: Any = (None, 0), **_: Any) -> torch.Tensor:
        bounds = torch.arange(len(q) + 1) * q.shape[1]
        flat = (each.flatten(0, 1) for each in (q, k, v))
        return attend_between(bounds, bounds, *flat, window_size[0], softmax_scale).view_as(q)

    # The wrapper of transformers 5.6.0 fails without attention sinks. It drops those that a kernel does not take.
    with_sinks = partial(AttentionInterface._global_mapping[FLASH], s_aux=torch.zeros(0))
    package = SimpleNamespace(flash_attn_func=func, flash_attn_varlen_func=varlen_func, flash_attn_with_kvcache=None)
    sys.modules["flash_attn_interface"] = package  # `patch.dict` would also undo what is added meanwhile.
    AttentionInterface.register(FLASH, with_sinks)
    try:
        with mock.patch.object(wrapper, "_loaded_implementation", None):
            yield seen
    finally:
        AttentionInterface.register(FLASH, with_sinks.func)
        del sys.modules["flash_attn_interface"]


def use_flash(trainer: Any) -> None:
    """For the language model alone."""
    trainer.model.config.get_text_config()._attn_implementation = FLASH
