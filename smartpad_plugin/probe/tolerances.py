"""How the probe compares a candidate with its reference, and how far the two may differ."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Runs = Sequence[Tensor]
"""A sample's output, as [tokens, size], in one or two runs of the same input."""


class Tolerance(NamedTuple):
    """Relative to the reference."""

    low_precision: float
    float32: float

    def of(self, precise: bool) -> float:
        return self.float32 if precise else self.low_precision


OUTPUT = Tolerance(0.1, 1e-4)
"""A token's hidden state or logits in another layout."""
LOGITS = Tolerance(0.02, 2e-5)
"""The model's logits against those that its family's description gives from the output layer."""
LOSS_OF_LOGITS = Tolerance(0.01, 1e-5)
"""A loss against the same one by another route, from the same hidden states."""
TOKEN_LOSS = Tolerance(0.02, 1e-4)
"""The trainer's loss in another layout."""
PAIR_LOSS = Tolerance(0.15, 1e-3)
"""A pair's loss is made of differences that are nearly as small as their rounding. Its gradient tells more."""
GRADIENT = Tolerance(0.5, 2e-3)
"""In another layout. In low precision, the direction of the typical token's."""
GRADIENT_SIZE = 1.3
"""In low precision, the factor by which the typical token's may be larger or smaller."""
LOSS_BY_PADDING = Tolerance(1e-3, 1e-6)
"""With other values at padded positions. The real ones are the same, so only the loss itself rounds."""
GRADIENT_BY_PADDING = Tolerance(0.1, 1e-4)
NORM = Tolerance(0.02, 1e-5)
"""A fused norm's output or gradient, for each token."""
NEIGHBOURS_IN_FLOAT32 = 1e-5
"""A sample's hidden states in a pack of the host's, with other samples around it."""
VARLEN_KERNEL = 0.03
"""Its output and gradients in bf16, against attention in float32."""

# Kernels that add with atomics differ from run to run. A leak is what exceeds that noise by this factor.
_ABOVE_NOISE = 4
# More than this is no rounding, and could hide a leak.
_MOST_NOISE = 0.05
# Of a token's logits, this many are compared.
COMPARED_FEATURES = 2048


def loss_differs(found: float, expected: float, tolerance: float, least: float = 0) -> bool:
    """A loss below `least` counts as that large. NaN differs from everything."""
    return not abs(found - expected) <= tolerance * max(abs(expected), least)


def outputs_differ(found: Sequence[Tensor], expected: Sequence[Tensor], precise: bool) -> bool:
    """Each is a sample's output, as [tokens, size]."""
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = ours[:, :COMPARED_FEATURES], theirs[:, :COMPARED_FEATURES]
        # An offset common to all logits means nothing, and would dwarf a real difference.
        by_token = errors(ours - ours.mean(-1, keepdim=True), theirs - theirs.mean(-1, keepdim=True))
        # In low precision a token now and then gets another expert, so the typical token decides.
        if not (by_token.max() if precise else by_token.median()) <= OUTPUT.of(precise):
            return True
    return False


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
