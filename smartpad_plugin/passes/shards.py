"""The last transform of a step under smartpad's own Ulysses.

The ranks of a group pool their samples and plan the same passes. Each rank's layers then compute one stretch of every
pass. The sampler and the global batch stay the host's.
"""

from dataclasses import replace

import torch
import torch.distributed as dist

from ..data.collation.fields import IGNORE_INDEX
from ..device.ranks import all_reduce_max
from ..planning.rounding import round_up
from ..samples.samples import Samples
from ..step.exchange import gather_samples
from .build import Pass, Targets


class SequenceGroup:
    """`degree` neighbouring ranks. Every rank must create this, because that is collective."""

    def __init__(self, degree: int, device: torch.device) -> None:
        self.degree = degree
        self.ranks = dist.new_subgroups(degree)[0]
        self.rank: int = dist.get_rank(self.ranks)
        self._device = device

    def pool(self, samples: Samples | None, any_weights: bool) -> Samples | None:
        """The samples of all ranks of the group, rank by rank. Collective. All groups get None if one cannot pool."""
        (most_rows,) = all_reduce_max(self._device, [samples.lengths.size if samples else 0])
        pooled = gather_samples(samples, most_rows, any_weights, self.ranks, self._device)
        (failed,) = all_reduce_max(self._device, [pooled is None])
        return None if failed or pooled is None else replace(pooled, pooled=True, ranks=1)

    def total(self, value: torch.Tensor) -> torch.Tensor:
        """The sum over the group. Collective."""
        value = value.clone()
        dist.all_reduce(value, group=self.ranks)
        return value

    def shard(self, whole: Pass, splits_targets: bool, multiple: int) -> Pass:
        """This rank's part. The group's losses add up to the whole pass's, by their targets or else by a factor."""
        assert whole.spans is not None and whole.inner is not None
        whole.spans.group = self
        inputs = {name: values.chunk(self.degree, dim=-1)[self.rank] for name, values in whole.inner.inputs.items()}
        own = replace(whole, inner=replace(whole.inner, inputs=inputs))
        if splits_targets and whole.targets is not None:
            return replace(own, targets=self._own_targets(whole.targets, multiple))
        return replace(own, scale=whole.scale / self.degree)

    def _own_targets(self, targets: Targets, multiple: int) -> Targets:
        start, end = (targets.count * rank // self.degree for rank in (self.rank, self.rank + 1))
        padding = (0, round_up(end - start + 1, multiple) - (end - start))
        fields = (targets.positions, 0), (targets.labels, IGNORE_INDEX), (targets.weights, 0)
        positions, labels, weights = (
            torch.nn.functional.pad(table[start:end], padding, value=v) for table, v in fields
        )
        return Targets(positions, labels, weights, end - start, targets.host_positions)
