"""Gives each weight one gradient, summed in float32, although its module runs once for each part of the tokens."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..patching import shadow_attr


def summing_gradients(module: nn.Module, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function` runs `module` on a part. The result does the same, for all parts of one call."""
    trained = [
        (owner, name, weight, _Float32Sum.apply(weight))
        for owner in module.modules()
        for name, weight in owner.named_parameters(recurse=False)
        if weight.requires_grad and type(weight) is nn.Parameter
    ]

    def run(*args: Any) -> Tensor:
        with ExitStack() as stack:
            for owner, name, weight, total in trained:
                stack.enter_context(shadow_attr(owner, **{name: _AddsTo.apply(weight.detach(), total)}))
            return function(*args)

    return run


class _Float32Sum(torch.autograd.Function):
    """Gives a tensor that takes no memory. Its gradients add up in float32, and then become the weight's."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.new_zeros((), dtype=torch.promote_types(weight.dtype, torch.float32)).expand(weight.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _AddsTo(torch.autograd.Function):
    """Gives the weight, whose gradient goes to `total`. Autocast does not cache it, and so sums nothing in 16 bits."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, total: Tensor) -> Tensor:
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient
