"""Turns the samples of one step into its micro-batches. There are always as many as the host made."""

from dataclasses import dataclass

from . import partition
from .build import Builder, MicroBatch
from .samples import Samples


@dataclass(frozen=True)
class StepLayout:
    builder: Builder
    flatten: bool
    movable: bool
    """Whether a sample keeps its weight in the loss when it moves to another micro-batch."""

    def arrange(self, samples: Samples) -> list[MicroBatch]:
        pairs = samples.lengths.shape[1] == 2
        rounding = self.builder.rounding
        widths = [rounding.length(length) for length in samples.lengths.max(axis=1).tolist()]
        groups = partition.as_drawn(samples.sizes)
        if self.flatten and not pairs:
            cap = max(len(group) * max(widths[sample] for sample in group) for group in groups)
            if self.movable:
                groups = partition.balance(samples.lengths[:, 0].tolist(), samples.sizes)
            return [self.builder.flat(samples, group, cap) for group in groups]

        if self.movable:
            regroup = partition.regroup_keeping_sizes if pairs or rounding.buckets else partition.regroup
            groups = regroup(widths, samples.sizes)
        batches = [self.builder.rows(samples, group) for group in groups]
        if self.flatten:
            for batch, group in zip(batches, groups, strict=True):
                ids = batch["input_ids"]
                batch.segments = self.builder.segments(samples.lengths[group].T.ravel(), ids.numel(), ids.device)
        return batches
