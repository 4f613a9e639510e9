"""Plans the passes of one step from its samples' lengths alone, so that `smartpad plan` can run it too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..arrays import Ints
from ..planning.rounding import Rounding, round_up
from . import partition

Highest = Callable[[Sequence[int]], Sequence[int]]
"""Gives the highest value that any rank has for each entry."""

# How many positions of padding a pass of padded rows takes on to save one pass. Where the layers get a flat row,
# padding costs only in the output layer.
_PASS_COST = 256
_PASS_COST_IF_FLAT = 1024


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
        return self.flat_length or self.size(rows_per_sample)

    def size(self, rows_per_sample: int) -> int:
        """What the budget counts: the positions that the trainer gets, and may make logits for."""
        return rows_per_sample * len(self.samples) * self.width if self.width else self.flat_length or 0


@dataclass(frozen=True)
class Drawn:
    """The host's own micro-batches of a step, in positions."""

    largest: int
    padding: int


@dataclass(frozen=True)
class StepLayout:
    """In each method, `lengths` has a line for each sample and a column for each of its rows."""

    rounding: Rounding
    flatten: bool
    host_multiple: int = 1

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

    def drawn(self, lengths: Ints, sizes: Sequence[int]) -> Drawn:
        groups, rows = partition.as_drawn(sizes), lengths.shape[1]
        widths = [round_up(int(lengths[group].max()), self.host_multiple) for group in groups]
        largest = max(size * round_up(width, self.rounding.base) for size, width in zip(sizes, widths, strict=True))
        return Drawn(rows * largest, rows * int(np.dot(sizes, widths)) - int(lengths.sum()))

    def merged(self, lengths: Ints, sizes: Sequence[int], budget: int, drawn: Drawn, highest: Highest) -> list[Shape]:
        """Few passes within `budget`. Ranks that have equal `sizes`, budgets and `drawn.largest` get equally many."""
        flat = self.flatten and lengths.shape[1] == 1
        groups = self._flat_groups(lengths, budget, highest) if flat else self._rows(lengths, sizes, budget, highest)
        if len(groups) > len(sizes) and budget >= drawn.largest:
            return self.as_many_as_drawn(lengths, sizes)
        # A soft rule, such as head alignment, gives way where it would pass the budget or the host's padding.
        rows, firm = lengths.shape[1], replace(self.rounding, multiple=self.rounding.base)
        plain = [self._shape(lengths, group, firm, budget) for group in groups]
        rounded = [self._shape(lengths, group, self.rounding, budget) for group in groups]
        rounded = [ours if ours.size(rows) <= budget else other for ours, other in zip(rounded, plain, strict=True)]
        padding = sum(shape.positions(rows) for shape in rounded) - int(lengths.sum())
        return rounded if padding <= drawn.padding else plain

    def _flat_groups(self, lengths: Ints, budget: int, highest: Highest) -> partition.Groups:
        tokens, capacity = lengths[:, 0].tolist(), max(budget - budget % self.rounding.base, 1)
        filled = partition.fill(tokens, capacity)
        return partition.spread(tokens, filled, highest([len(filled)])[0], capacity)

    def _rows(self, lengths: Ints, sizes: Sequence[int], budget: int, highest: Highest) -> partition.Groups:
        """All ranks cut at the same places, because TRL gathers a value for each pair of a pass."""
        rows, longest = lengths.shape[1], lengths.max(axis=1)
        # A pair weighs one over the size of its micro-batch, and the trainer takes a plain mean over a pass.
        kinds = np.repeat(sizes, sizes) if rows == 2 else np.zeros_like(longest)
        order = np.lexsort((-longest, -kinds))
        widths = np.array([rows * round_up(each, self.rounding.base) for each in highest(longest[order].tolist())])
        cost = _PASS_COST_IF_FLAT if self.flatten else _PASS_COST
        parts = np.split(widths, np.flatnonzero(np.diff(kinds[order])) + 1)
        counts = [count for part in parts for count in partition.cut_into_rows(part.tolist(), budget, cost)]
        return [order[group].tolist() for group in partition.as_drawn(counts)]

    def _shape(self, lengths: Ints, group: list[int], rounding: Rounding, cap: int) -> Shape:
        own = lengths[group]
        # A loss over pairs needs rows, so there only the layers get a flat row.
        width = None if self.flatten and own.shape[1] == 1 else rounding.length(int(own.max()))
        return Shape(group, width, rounding.flat_length(int(own.sum()), cap) if self.flatten else None)
