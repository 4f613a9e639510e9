"""What a pass's layers save for the backward pass, from the least memory to the least work.

Each rung of the ladder changes one layer. For a model of n layers:

    0     every layer is checkpointed, runs its MLP in tiles, and has its input in host RAM
    n     every layer is checkpointed, and runs its MLP in tiles
    2n    every layer is checkpointed
    3n    every layer keeps its activations
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from ..arrays import Ints


class Saves(NamedTuple):
    """Numbers of layers. The backward pass frees the last ones first, and holds the most while they run."""

    kept: int = 0
    """The last ones."""
    tiled: int = 0
    """The last ones."""
    offloaded: int = 0
    """The first ones."""


class Ladder(NamedTuple):
    """The rungs that a run may take. A pass without a backward pass has no layers here, and so one rung."""

    layers: int = 0
    lowest: int = 0
    host: int = 0
    """Where the config's own checkpointing is."""
    highest: int = 0
    tiles: bool = False
    """Whether its rungs between n and 2n change anything."""

    @property
    def checkpointed(self) -> int:
        return 2 * self.layers

    def lowest_for(self, samples: int) -> int:
        """Host RAM is only for a pass that cannot be split."""
        return self.lowest if samples == 1 else max(self.lowest, self.layers)

    def saves(self, rung: int) -> Saves:
        """
        >>> [tuple(Ladder(4, tiles=True).saves(rung)) for rung in (1, 7, 9)]
        [(0, 4, 3), (0, 1, 0), (1, 0, 0)]
        """
        tiled = min(max(self.checkpointed - rung, 0), self.layers) if self.tiles else 0
        return Saves(max(rung - self.checkpointed, 0), tiled, max(self.layers - rung, 0))


def ladder_of(layers: int, kept_by_host: int, keeps: bool, recomputes: bool, tiles: bool, offloads: bool) -> Ladder:
    host = 2 * layers + kept_by_host
    if kept_by_host and not recomputes:
        return Ladder(layers, host, host, 3 * layers if keeps else host)
    lowest = 0 if offloads else layers if tiles else 2 * layers
    return Ladder(layers, lowest, host, 3 * layers if keeps else host, tiles)


@cache
def saves_by_rung(layers: int, tiles: bool) -> Ints:
    """A line for each field of `Saves`, and a column for each rung."""
    return np.array([Ladder(layers, tiles=tiles).saves(rung) for rung in range(3 * layers + 1)]).T
