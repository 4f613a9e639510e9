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
        builder, lengths = self.builder, samples.lengths
        groups, positions = partition.arrange(lengths, samples.sizes, builder.rounding, self.flatten, self.movable)
        if self.flatten and lengths.shape[1] == 1:
            return [builder.flat(samples, group, size) for group, size in zip(groups, positions, strict=True)]
        batches = [builder.rows(samples, group) for group in groups]
        if self.flatten:
            for batch, group, size in zip(batches, groups, positions, strict=True):
                batch.spans = builder.spans(lengths[group].T.ravel(), size, batch["input_ids"].device)
        return batches
