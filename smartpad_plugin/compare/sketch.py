"""Sums a model's gradient up in a few numbers, from which two runs' distance can be told."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..private.of_torch import local_shard

_SIDE, _FOLDED = 32, 1024
_NUMBERS_AT_ONCE = 1 << 24


def sketch_of(gradients: Iterable[Tensor | None]) -> list[float] | None:
    """Each is multiplied by random signs from both sides, which keeps distances on average.

    None if there is no gradient, or it is not finite.
    """
    parts = [_projected(local_shard(own), number) for number, own in enumerate(gradients) if own is not None]
    total = torch.stack(parts).sum(0) if parts else None
    return total.flatten().tolist() if total is not None and total.isfinite().all() else None


def _projected(gradient: Tensor, seed: int) -> Tensor:
    generator, total = torch.Generator().manual_seed(seed), torch.zeros(_SIDE, _SIDE)
    if not gradient.numel():
        return total
    gradient = gradient.detach().to_dense()
    if gradient.ndim < 2:  # FSDP's flat shard may be as long as a layer.
        gradient = torch.nn.functional.pad(gradient.flatten(), (0, -gradient.numel() % _FOLDED)).view(-1, _FOLDED)
    matrix, width = gradient.flatten(0, -2), gradient.shape[-1]

    def signs(*shape: int) -> Tensor:
        return (torch.randint(2, shape, generator=generator) * 2.0 - 1).to(gradient.device)

    right = signs(width, _SIDE)
    for part in matrix.split(max(_NUMBERS_AT_ONCE // width, 1)):
        total += (signs(_SIDE, len(part)) @ (part.float() @ right)).cpu()
    return total
