"""Data sets whose items are packs. They hold no tokens of their own, so nothing is copied or cached on disk."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from .padding import Padding
from .pieces import Pieces, lay_out

KEPT_WHOLE = "Each stays whole in a row of its own. Set `packing_strategy: bfd_split` to split them."
BUFFER_SAMPLES = 10_000
_BUFFER_TOKENS = 1 << 20
_BUFFER_PACKS = 32


class Part(NamedTuple):
    sample: Mapping[str, Any]
    start: int
    stop: int


@dataclass(eq=False, repr=False)
class PackedDataset(Dataset[list[Part]]):
    data: Any
    pieces: Pieces
    padding: Padding
    column_names = None  # Axolotl asks every data set for them.

    def __len__(self) -> int:
        return len(self.pieces)

    def __getitem__(self, index: int) -> list[Part]:
        return [Part(self.padding.remove(self.data[at]), start, stop) for at, start, stop in self.pieces.of(index)]


@dataclass(eq=False, repr=False)
class PackedStream(IterableDataset[list[Part]]):
    """Packs a stream in a bounded buffer. Each worker's count of packs is a multiple of `unit`."""

    data: Iterable[Any]
    capacity: int
    strategy: str
    unit: int
    fill: bool
    seed: int
    padding: Padding
    _epoch = 0
    column_names = None

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if hasattr(self.data, "set_epoch"):
            self.data.set_epoch(epoch)

    def __iter__(self) -> Iterator[list[Part]]:
        rng = np.random.default_rng([self.seed, self._epoch])
        most_tokens = max(_BUFFER_TOKENS, _BUFFER_PACKS * self.capacity)
        buffer: list[Part] = []
        tokens = given = 0
        for sample in map(self.padding.remove, self.data):
            buffer.append(Part(sample, 0, len(sample["input_ids"])))
            tokens += buffer[-1].stop
            if buffer[-1].stop > self.capacity and self.strategy == "bfd":
                warnings.warn(f"smartpad: some samples are longer than a pack. {KEPT_WHOLE}", stacklevel=1)
            if len(buffer) >= BUFFER_SAMPLES or tokens >= most_tokens:
                pieces = self._lay_out(buffer)
                packs = _packs(buffer, pieces)
                # The emptiest pack waits for more samples.
                buffer = packs.pop(int(pieces.tokens.argmin())) if len(packs) > 1 else []
                tokens = sum(part.stop - part.start for part in buffer)
                given += len(packs)
                yield from (packs[index] for index in rng.permutation(len(packs)))
        packs = _packs(buffer, self._lay_out(buffer).evened(self.unit, given, self.fill))
        yield from (packs[index] for index in rng.permutation(len(packs)))

    def _lay_out(self, buffer: list[Part]) -> Pieces:
        lengths = np.array([part.stop - part.start for part in buffer], dtype=np.int64)
        return lay_out(lengths, self.capacity, self.strategy)


def _packs(buffer: list[Part], pieces: Pieces) -> list[list[Part]]:
    return [
        [Part(buffer[at].sample, buffer[at].start + start, buffer[at].start + stop) for at, start, stop in pieces.of(p)]
        for p in range(len(pieces))
    ]


def gives_packs(source: Any) -> bool:
    """Whether a loader does. accelerate may put a shard between it and its data set."""
    return source is not None and (
        isinstance(source, PackedDataset | PackedStream) or gives_packs(getattr(source, "dataset", None))
    )
