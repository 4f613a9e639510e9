"""Plans the passes of one step from its samples' lengths alone, so that `smartpad plan` can run it too."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..arrays import Ints
from ..planning.rounding import Rounding
from . import partition


@dataclass(frozen=True)
class Shape:
    """One pass, as planned."""

    samples: list[int]
    width: int | None
    """Of the padded rows that the trainer gets. None gives it one flat row."""
    flat_length: int | None
    """Of the one row that the model's layers get. None gives them the padded rows."""

    def positions(self, rows_per_sample: int) -> int:
        """How many the layers compute."""
        return self.flat_length or rows_per_sample * len(self.samples) * (self.width or 0)


@dataclass(frozen=True)
class StepLayout:
    """In each method, `lengths` has a line for each sample and a column for each of its rows."""

    rounding: Rounding
    flatten: bool

    def one_pass(self, lengths: Ints, cap: int) -> Shape:
        """All samples together. `cap` is the size of the micro-batch that they came in."""
        return self._shape(lengths, list(range(len(lengths))), self.rounding, cap)

    def as_many_as_drawn(self, lengths: Ints, sizes: Sequence[int]) -> list[Shape]:
        """A pass for each of the host's micro-batches, which held `sizes` samples. None is above its largest."""
        rows, rounding = lengths.shape[1], self.rounding
        widths = [rounding.length(length) for length in lengths.max(axis=1).tolist()]

        def area(group: list[int]) -> int:
            return int(rows * len(group) * max(widths[sample] for sample in group))

        if self.flatten and rows == 1:
            cap = max(map(area, partition.as_drawn(sizes)))
            groups = partition.balance(lengths[:, 0].tolist(), sizes)
            return [self._shape(lengths, group, rounding, cap) for group in groups]
        regroup = partition.regroup_keeping_sizes if rows == 2 or rounding.buckets else partition.regroup
        return [self._shape(lengths, group, rounding, area(group)) for group in regroup(widths, sizes)]

    def _shape(self, lengths: Ints, group: list[int], rounding: Rounding, cap: int) -> Shape:
        own = lengths[group]
        # A loss over pairs needs rows, so there only the layers get a flat row.
        width = None if self.flatten and own.shape[1] == 1 else rounding.length(int(own.max()))
        return Shape(group, width, rounding.flat_length(int(own.sum()), cap) if self.flatten else None)
