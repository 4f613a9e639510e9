"""Stands in for `transformer_engine.pytorch`, which needs a GPU. `harness.engine` loads it under that name.

As in the real library, FP8 is on only within `fp8_autocast`. A layer then rounds to FP8, refuses misaligned shapes, and
saves other tensors for the backward pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

calls: list[bool] = []
"""Whether FP8 was on, for each call of a layer that trains."""
_enabled = [False]


@contextmanager
def fp8_autocast(enabled: bool = True, fp8_recipe: Any = None) -> Iterator[None]:
    _enabled.append(enabled)
    try:
        yield
    finally:
        _enabled.pop()


def _rounded(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scale = tensor.abs().max().clamp_min(1e-12) / 448
    return (tensor / scale).to(torch.float8_e4m3fn), scale


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.fp8 = _enabled[-1]
        saved = (*_rounded(states), *_rounded(weight)) if ctx.fp8 else (states, weight)
        ctx.save_for_backward(*saved)
        return torch.nn.functional.linear(*_operands(saved))

    @staticmethod
    def backward(ctx: Any, slope: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        states, weight = _operands(ctx.saved_tensors)
        return slope.float() @ weight, slope.flatten(0, -2).T.float() @ states.flatten(0, -2)


def _operands(saved: Any) -> list[torch.Tensor]:
    return (
        [each.float() for each in saved]
        if len(saved) == 2
        else [saved[0].float() * saved[1], saved[2].float() * saved[3]]
    )


class Linear(torch.nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: bool, params_dtype: torch.dtype) -> None:
        super().__init__()
        assert not bias
        self.in_features, self.out_features = in_features, out_features
        self.weight = torch.nn.Parameter(torch.empty(out_features, in_features, dtype=params_dtype))

    def forward(self, inp: torch.Tensor) -> torch.Tensor:
        if _enabled[-1] and inp.shape[:-1].numel() % 16:
            raise ValueError("FP8 execution requires the product of all dimensions but the last to be divisible by 16")
        if self.training:
            calls.append(_enabled[-1])
        return _Product.apply(inp, self.weight)


class LayerNorm(torch.nn.LayerNorm):
    pass


class TransformerLayer(torch.nn.Module):
    pass
