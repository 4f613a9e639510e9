"""Checks that torch's fused RMSNorm computes what a model's own norms do."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..models.fused.norms import Norm, fused_norm
from ..private.of_torch import with_parameters
from .tolerances import NORM

_WIDTH = 1024
# Epsilon matters only for a state that is nearly zero.
_SCALES = (1.0, 1e-2, 1e-3, 1e-4)


def check_norms(norms: Iterable[nn.Module], device: torch.device) -> str | None:
    """Why the output, its type or a gradient differs for one of these modules, or None. It tries one of each kind."""
    kinds = {(type(norm), *_settings(norm), getattr(norm, "weight", torch.zeros(0)).dtype): norm for norm in norms}
    for norm in kinds.values():
        fused = fused_norm(norm)
        for dtype in (torch.float32, torch.bfloat16 if _has_bfloat16(norm) else torch.float16):
            if fused and not _agree(
                _outcome(norm, fused, dtype, device), _outcome(norm, type(norm).forward, dtype, device)
            ):
                return f"in the probe, torch's own operator did not give the results of {type(norm).__name__}"
    return None


def _settings(norm: nn.Module) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in vars(norm).items() if isinstance(value, int | float)]


def _has_bfloat16(norm: nn.Module) -> bool:
    return any(weight.dtype == torch.bfloat16 for weight in norm.parameters())


def _outcome(norm: nn.Module, forward: Norm, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """The module gets a weight of the probe's, since its own may be sharded, or be all ones."""
    generator = torch.Generator().manual_seed(0)
    states, slope = torch.randn(2, len(_SCALES), _WIDTH, generator=generator)
    states = (states * torch.tensor(_SCALES)[:, None]).to(device, dtype).requires_grad_()
    drawn = torch.randn(_WIDTH, generator=generator).to(device)
    weights = {name: nn.Parameter(drawn.to(weight.dtype)) for name, weight in norm.named_parameters()}
    with torch.enable_grad():
        output = forward(with_parameters(copy.copy(norm), weights), states)
        return [output.detach(), *torch.autograd.grad(output, [states, *weights.values()], slope.to(output))]


def _agree(found: list[Tensor], expected: list[Tensor]) -> bool:
    tolerance = NORM.of(all(tensor.dtype == torch.float32 for tensor in expected))

    def is_close(one: Tensor, other: Tensor) -> bool:
        error, size = (one.float() - other.float()).norm(dim=-1), other.float().norm(dim=-1)
        return one.dtype == other.dtype and bool((error <= tolerance * size).all())

    return all(map(is_close, found, expected))
