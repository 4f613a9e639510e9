"""The weighted cross-entropy of an output layer, computed a few positions at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..hooktypes import ModelSupport
from ..step.passes import Targets
from .parts import compute_dtype

# 512 positions of a 128,000-word vocabulary in 16 bits, which keeps a card's matrix units busy.
CHUNK_BYTES = 1 << 27
# Every FP8 recipe's multiple divides this.
_CHUNK_MULTIPLE = 128


def is_plain_linear(layer: Any, forward: Callable[..., Any]) -> bool:
    """Whether the layer's `forward` does nothing but multiply by an ordinary tensor, and add a bias."""
    multiplies = getattr(forward, "__func__", None) is torch.nn.Linear.forward
    return multiplies and type(layer.weight) in (torch.nn.Parameter, Tensor)


def linear_loss(layer: Any, hidden: Tensor, targets: Targets, support: ModelSupport) -> Tensor:
    """For a plain linear layer. `hidden` has a line for each target. It costs no more products than full logits."""
    return _LinearLoss.apply(hidden, layer.weight, layer.bias, targets, support, torch.is_grad_enabled())


def recomputed_loss(
    forward: Callable[..., Tensor], vocabulary: int, hidden: Tensor, targets: Targets, support: ModelSupport
) -> Tensor:
    """For any other layer, such as one in FP8 or with an adapter. Each chunk runs again in the backward pass."""

    def of_chunk(states: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        logits = finish_logits(forward(states[None])[0], support).float()
        return (torch.nn.functional.cross_entropy(logits, labels, reduction="none") * weights).sum()

    size = _chunk_size(vocabulary, torch.float32)
    chunks = zip(*(each.split(size) for each in (hidden, targets.labels, targets.weights)), strict=True)
    return torch.stack([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks]).sum()


def finish_logits(logits: Tensor, support: ModelSupport) -> Tensor:
    if support.logit_scale != 1:
        logits = logits * support.logit_scale
    return torch.tanh(logits / support.logit_cap) * support.logit_cap if support.logit_cap else logits


def _chunk_size(vocabulary: int, dtype: torch.dtype) -> int:
    return int(max(CHUNK_BYTES // (vocabulary * dtype.itemsize * _CHUNK_MULTIPLE), 1) * _CHUNK_MULTIPLE)


class _LinearLoss(torch.autograd.Function):
    """Computes each chunk's gradients while its logits exist. The backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Targets,
        support: ModelSupport,
        trains: bool,
    ) -> Tensor:
        ctx.gradients = [
            torch.zeros_like(each) if trains and needed else None
            for each, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        to_hidden, to_weight, to_bias = ctx.gradients
        dtype, loss = compute_dtype(weight), hidden.new_zeros((), dtype=torch.float32)
        matrix, size = weight.to(dtype), _chunk_size(len(weight), dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, len(hidden), size):
                part = slice(start, start + size)
                states, weights = hidden[part].to(dtype), targets.weights[part, None]
                logits = states @ matrix.T if bias is None else torch.addmm(bias.to(dtype), states, matrix.T)
                losses, slope = _losses_and_slope(logits, targets.labels[part, None].clamp_min(0), support, trains)
                del logits
                loss += (losses * weights).sum()
                if slope is None:
                    continue
                # The weights go onto the narrow side of each product, which spares a sweep over the logits.
                weights = weights * support.logit_scale
                if to_hidden is not None:
                    to_hidden[part] = slope @ matrix * weights
                if to_weight is not None and to_weight.dtype == dtype:
                    to_weight.addmm_(slope.T, (states * weights).to(dtype))
                elif to_weight is not None:
                    to_weight += slope.T @ (states * weights).to(dtype)
                if to_bias is not None:
                    to_bias += (weights.T.to(dtype) @ slope)[0]
                del slope
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(each if each is None else each.mul_(scale) for each in gradients), None, None, None


def _losses_and_slope(
    logits: Tensor, labels: Tensor, support: ModelSupport, trains: bool
) -> tuple[Tensor, Tensor | None]:
    """Each position's loss, and its derivative by the scaled logits."""
    logits = finish_logits(logits, support)
    log_chances = torch.log_softmax(logits, -1, dtype=torch.float32)
    losses = -log_chances.gather(1, labels)
    if not trains:
        return losses, None
    slope = log_chances.exp_().scatter_add_(1, labels, torch.full_like(losses, -1))
    if support.logit_cap:
        slope.addcmul_(slope * logits, logits, value=-(support.logit_cap**-2))
    return losses, slope.to(logits.dtype)
