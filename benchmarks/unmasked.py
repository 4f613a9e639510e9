"""Spares a stock host on a CPU the dense mask of its packs, which it does not have on a GPU.

There, FlashAttention and torch's variable-length kernel attend within each sample. A CPU has neither.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from unittest import mock

import torch
from torch import Tensor


@contextmanager
def attending_by_sample() -> Iterator[None]:
    """SDPA runs its causal kernel on each sample that a pack's mask shows."""
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def by_sample(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
        if attn_mask is None:
            return sdpa(query, key, value, **options)
        rows = []
        for *states, lengths in zip(*(each.split(1) for each in (query, key, value)), _lengths(attn_mask), strict=True):
            samples = zip(*(each.split(lengths, dim=2) for each in states), strict=True)
            rows.append(torch.cat([sdpa(*sample, **options | {"is_causal": True}) for sample in samples], dim=2))
        return torch.cat(rows)

    with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", by_sample):
        yield


@lru_cache(maxsize=1)  # All layers get the same mask.
def _lengths(mask: Tensor) -> list[list[int]]:
    """A sample begins at a token that does not see the one before it. Masked padding counts as one more sample."""
    visible = mask[:, 0] == 0 if mask.is_floating_point() else mask[:, 0]
    begins = ~visible.diagonal(-1, 1, 2) & visible.diagonal(0, 1, 2)[:, :-1]
    ends = torch.nn.functional.pad(begins, (0, 1), value=True)
    return [(row.nonzero()[:, 0] + 1).diff(prepend=torch.zeros(1, dtype=torch.long)).tolist() for row in ends]
