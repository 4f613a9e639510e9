"""Tells whether a sample's output follows its neighbours, however slightly."""

from collections.abc import Sequence

import torch
from torch import Tensor

Runs = Sequence[Tensor]
"""A sample's output, as [tokens, size], in one or two runs of the same input."""

# Kernels that add with atomics differ from run to run. A leak is what exceeds that noise by this factor.
_ABOVE_NOISE = 4
# More than this is no rounding, and could hide a leak.
_MOST_NOISE = 0.05


def leaks(plain: Runs, others: Sequence[Runs]) -> bool:
    """Whether it differs in all `others`, which have other neighbours. Without noise, one bit is a difference."""
    return not any(_are_alike(plain, other) for other in others)


def errors(found: Tensor, expected: Tensor) -> Tensor:
    """For each token, relative to its size."""
    return torch.div((found - expected).norm(dim=-1), expected.norm(dim=-1).clamp_min(1e-12))


def _are_alike(first: Runs, second: Runs) -> bool:
    noise = torch.maximum(errors(first[0], first[-1]), errors(second[0], second[-1]))
    typical = float(noise[noise > 0].median()) if (noise > 0).any() else 0.0
    least = torch.stack([errors(one, other) for one in first for other in second]).amin(0)
    return typical <= _MOST_NOISE and bool((least <= _ABOVE_NOISE * noise.clamp_min(typical)).all())
