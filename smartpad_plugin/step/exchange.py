"""Moves samples between data-parallel ranks, so that none waits for another."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from ..device.copies import to_cpu, to_device
from ..samples.samples import Samples
from .prefixes import POOL_SIZE

_HEADER, _LINES = 5, 5


def exchange_group() -> Any:
    """Return the ranks with which this one trades samples, or None for all. Collective."""
    world = dist.get_world_size()
    pools = [list(range(start, min(start + POOL_SIZE, world))) for start in range(0, world, POOL_SIZE)]
    return dist.new_subgroups_by_enumeration(pools)[0] if len(pools) > 1 else None


def gather_samples(
    samples: Samples | None, most_rows: int, any_weights: bool, group: Any, device: torch.device
) -> Samples | None:
    """The samples of all ranks of `group`, or None on all of them if the step does not allow that. Collective.

    It needs equally many micro-batches of text on every rank: packs, or else rows of one size. Then each rank keeps its
    number of rows, and no pass has to be larger than the host's largest micro-batch. A sample takes its weight along.
    Without `any_weights` the loss cannot give it one, so all have to weigh alike.
    """

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        own = to_device(tensor.contiguous(), device)
        gathered = own.new_empty(dist.get_world_size(group), len(own))
        dist.all_gather(list(gathered), own, group=group)
        return gathered

    tables = gather(torch.from_numpy(_describe(samples, most_rows))).cpu().numpy()
    shapes, (counts, buffer_sizes) = tables[:, : _HEADER - 2], tables[:, _HEADER - 2 : _HEADER].T
    if samples is None or not shapes.all() or (shapes != shapes[0]).any():
        return None

    stride, per_sample, places = int(buffer_sizes.max()), samples.lengths.shape[1], np.arange(most_rows)
    lengths, starts, bits, sizes, padded_sizes = tables[:, _HEADER:].reshape(len(tables), _LINES, -1).transpose(1, 0, 2)
    denominators, rows = bits[places < counts[:, None]].view(np.float64), places < per_sample * counts[:, None]
    if not any_weights and (denominators != denominators[0]).any():
        return None
    padded = (torch.nn.functional.pad(values, (0, stride - len(values))) for values in samples.tokens.values())
    return Samples(
        tokens=dict(zip(samples.tokens, to_cpu([gather(values).ravel() for values in padded]), strict=True)),
        starts=(starts + stride * np.arange(len(tables))[:, None])[rows].reshape(-1, per_sample),
        lengths=lengths[rows].reshape(-1, per_sample),
        extras={name: gather(values).ravel() for name, values in samples.extras.items()},
        sizes=sizes[sizes > 0].tolist(),
        denominators=denominators,
        blanks=samples.blanks,
        ranks=len(tables),
        padded_sizes=padded_sizes[padded_sizes > 0].tolist(),
        device=samples.device,
        count=samples.count,
    )


def _describe(samples: Samples | None, most_rows: int) -> NDArray[np.int64]:
    header, lines = np.zeros(_HEADER, dtype=np.int64), np.zeros((_LINES, most_rows), dtype=np.int64)
    even = samples and (samples.padded_sizes or len(set(samples.sizes)) == 1)
    if samples and even and not samples.media and samples.lengths.size <= most_rows:
        fields, size = len(samples.tokens) + len(samples.extras), -1 if samples.padded_sizes else samples.sizes[0]
        header[:] = len(samples.sizes), size, fields, len(samples.lengths), len(samples.tokens["input_ids"])
        bits = samples.denominators.astype(np.float64).view(np.int64)
        contents: Any = samples.lengths.ravel(), samples.starts.ravel(), bits, samples.sizes, samples.padded_sizes
        for line, content in zip(lines, contents, strict=True):
            line[: len(content)] = content
    return np.append(header, lines)
