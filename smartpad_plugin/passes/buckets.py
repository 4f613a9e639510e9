"""Puts the sequences of a flat row into a few batches of padded rows, for layers that cannot take boundaries."""

from collections.abc import Sequence

import numpy as np
import torch

from ..arrays import Ints
from ..device.copies import to_device
from ..step.partition import Groups, as_drawn, cut_into_rows


def into_buckets(shapes: Ints, call_cost: int, rows_for: Ints | None = None) -> Groups:
    """Group sequences so that their padded shapes and `call_cost` for each group add up to the least.

    `shapes` has a line for each sequence, whose product is its cost. A group of n gets `rows_for[n - 1]` rows.

    >>> into_buckets(np.array([[10], [900], [20], [880]]), 128)
    [[0, 2], [1, 3]]
    """
    count, order = len(shapes), np.argsort(-shapes.prod(axis=1), kind="stable")
    sizes = cut_into_rows(shapes[order], np.inf, np.full(count, call_cost), np.full(count, count), rows_for)
    return sorted(sorted(order[group].tolist()) for group in as_drawn(sizes))


def padded(rows: Sequence[Ints], width: int) -> Ints:
    """Each row goes on with its own tokens again, because some layers' gradients are NaN at a state of zeros."""
    return np.stack([row[np.arange(width) % len(row)] for row in rows])


class Lookup:
    """Takes lines of a tensor by a table, which under a `device_map` each layer needs on its own device."""

    def __init__(self, table: Ints) -> None:
        self._table = table
        self._is_range = np.array_equal(table, np.arange(len(table)))
        self._placed: dict[torch.device, torch.Tensor] = {}

    def on(self, device: torch.device) -> torch.Tensor:
        if device not in self._placed:
            self._placed[device] = to_device(self._table, device)
        return self._placed[device]

    def __call__(self, lines: torch.Tensor) -> torch.Tensor:
        """Of a line's copies, only one may get a gradient. `spans.pick` is for the other case."""
        return (
            lines if self._is_range and len(lines) == len(self._table) else lines.index_select(0, self.on(lines.device))
        )
