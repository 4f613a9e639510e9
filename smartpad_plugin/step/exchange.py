"""Moves samples between data-parallel ranks, so that none waits for another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from .prefixes import POOL_SIZE
from .samples import Samples

_HEADER = 4


def all_reduce_max(device: torch.device, values: Sequence[int]) -> Sequence[int]:
    """The highest value that any rank has for each entry. Collective."""
    if not (dist.is_available() and dist.is_initialized()):
        return values
    tensor = torch.tensor(values, dtype=torch.int64, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return list(tensor.tolist())


def exchange_group() -> Any:
    """Return the ranks with which this one trades samples, or None for all. Collective."""
    world = dist.get_world_size()
    pools = [list(range(start, min(start + POOL_SIZE, world))) for start in range(0, world, POOL_SIZE)]
    return dist.new_subgroups_by_enumeration(pools)[0] if len(pools) > 1 else None


def gather_samples(
    samples: Samples | None, most_rows: int, any_weights: bool, group: Any, device: torch.device
) -> Samples | None:
    """The samples of all ranks of `group`, or None on all of them if the step does not allow that. Collective.

    It needs micro-batches of text, of one size on every rank. Then each rank keeps its number of samples, and no pass
    has to be larger than the host's largest micro-batch. A sample takes its weight along. Without `any_weights` the
    loss cannot give it one, so all have to weigh alike.
    """

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        gathered = tensor.new_empty(dist.get_world_size(group), len(tensor))
        dist.all_gather(list(gathered), tensor.contiguous(), group=group)
        return gathered

    tables = gather(torch.from_numpy(_describe(samples, most_rows)).to(device)).cpu().numpy()
    shapes, buffer_sizes = tables[:, : _HEADER - 1], tables[:, _HEADER - 1]
    if samples is None or not shapes.all() or (shapes != shapes[0]).any():
        return None

    stride, rows, per_sample = int(buffer_sizes.max()), samples.lengths.size, samples.lengths.shape[1]
    denominators = tables[:, _HEADER + 2 * rows : _HEADER + 2 * rows + len(samples.lengths)].ravel().view(np.float64)
    if not any_weights and (denominators != denominators[0]).any():
        return None
    starts = tables[:, _HEADER + rows : _HEADER + 2 * rows] + stride * np.arange(len(tables))[:, None]
    return Samples(
        tokens={
            name: gather(torch.nn.functional.pad(values, (0, stride - len(values)))).ravel()
            for name, values in samples.tokens.items()
        },
        starts=starts.reshape(-1, per_sample),
        lengths=tables[:, _HEADER : _HEADER + rows].reshape(-1, per_sample),
        extras={name: gather(values).ravel() for name, values in samples.extras.items()},
        sizes=samples.sizes * len(tables),
        denominators=denominators,
        blanks=samples.blanks,
    )


def _describe(samples: Samples | None, most_rows: int) -> NDArray[np.int64]:
    table = np.zeros(_HEADER + 3 * most_rows, dtype=np.int64)
    if samples and not samples.media and len(set(samples.sizes)) == 1 and samples.lengths.size <= most_rows:
        fields = len(samples.tokens) + len(samples.extras)
        header = [len(samples.sizes), samples.sizes[0], fields, len(samples.tokens["input_ids"])]
        bits = samples.denominators.astype(np.float64).view(np.int64)
        content = np.concatenate([header, samples.lengths.ravel(), samples.starts.ravel(), bits])
        table[: len(content)] = content
    return table
