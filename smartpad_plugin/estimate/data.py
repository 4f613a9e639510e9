"""Hands a tokenised data set from the host's process to `smartpad plan --data`. The ids stay on disk."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import Ints
from ..samples.trie import Trie, build_trie
from ..trial.driver import Packed, Tokenised
from .towers import Towers, towers_for

_TABLES, _IDS, _PACKS = "lengths.npz", "ids.bin", "packs"


@dataclass(frozen=True)
class Data:
    lengths: Ints
    """[samples, rows per sample], as the host cuts them, in the order in which it draws them."""
    whole: Ints
    """The same before any is cut or dropped, in any order."""
    cut_tokens: int
    ids: NDArray[np.int32] | None = None
    starts: Ints | None = None
    """Like `lengths`: where each row begins in `ids`."""
    labels: int | None = None
    """How many tokens have a label. None stands for all."""
    whole_labels: Ints | None = None
    """For each of `whole`."""
    packed: Packed | None = None
    towers: Towers | None = None
    in_packs: "Data | None" = None
    """The samples of `packed`."""

    @cached_property
    def labelled_share(self) -> float:
        return 1 if self.labels is None else self.labels / max(int(self.lengths.sum()), 1)

    def rows(self, samples: Ints) -> Iterator[NDArray[np.int32]]:
        """The ids of these samples' rows, if they are known."""
        if self.ids is not None and self.starts is not None:
            bounds = zip(self.starts[samples].ravel().tolist(), self.lengths[samples].ravel().tolist(), strict=True)
            yield from (self.ids[start : start + length] for start, length in bounds)

    def in_order(self, order: Ints) -> "Data":
        starts = None if self.starts is None else self.starts[order]
        return replace(self, lengths=self.lengths[order], starts=starts, towers=self.towers and self.towers.of(order))

    def trie(self, samples: Ints) -> Trie | None:
        if not (rows := [row.astype(np.int64) for row in self.rows(samples)]):
            return None
        media = self.media(samples)
        return build_trie(media.with_contents(rows) if media else rows)

    def media(self, samples: Ints) -> Towers | None:
        """None if these samples are all text."""
        return self.towers.of(samples) if self.towers and self.towers.contents[samples].any() else None


def save_data(folder: Path, cut: Tokenised, order: Ints, whole: Tokenised) -> None:
    with (folder / _IDS).open("wb") as file:
        file.writelines(np.asarray(row, dtype=np.int32).tobytes() for row in cut.ids)
    starts = cut.lengths.cumsum().reshape(cut.lengths.shape) - cut.lengths
    tables: dict[str, Any] = {"lengths": cut.lengths[order], "starts": starts[order], "whole": whole.lengths}
    tables |= {"labels": _labels(cut), "whole_labels": _labels(whole)}
    if cut.media and cut.lengths.any():
        tables |= vars(towers_for(np.memmap(folder / _IDS, np.int32, "r"), cut.lengths, cut.media).of(order))
    np.savez(folder / _TABLES, **tables)


def with_saved_ids(folder: Path, samples: Tokenised) -> Tokenised:
    """Its own can be read only once, which `save_data` has done."""
    ids = load_data(folder, 0).ids
    rows: Any = () if ids is None else np.split(ids, samples.lengths.cumsum()[:-1])
    return replace(samples, ids=rows)


def save_packs(folder: Path, packed: Packed) -> None:
    (folder / _PACKS).mkdir()
    tables = {name: table for name, table in vars(packed).items() if isinstance(table, np.ndarray)}
    np.savez(folder / f"{_PACKS}.npz", **tables)  # type: ignore[arg-type]
    if samples := packed.samples:
        save_data(folder / _PACKS, samples, np.arange(len(samples.lengths)), samples)


def load_data(folder: Path, cut_tokens: int) -> Data:
    with np.load(folder / _TABLES) as tables:
        lengths, path = tables["lengths"], folder / _IDS
        has_ids = 0 < path.stat().st_size == lengths.sum() * np.int32().nbytes
        ids = np.asarray(np.memmap(path, np.int32, "r")) if has_ids else None
        packed = Packed(**np.load(folder / f"{_PACKS}.npz")) if (folder / _PACKS).exists() else None
        in_packs = load_data(folder / _PACKS, 0) if (folder / _PACKS / _TABLES).exists() else None
        names = [field.name for field in fields(Towers)]
        towers = Towers(*(tables[name][()] for name in names)) if names[0] in tables else None
        labels = int(tables["labels"].sum()), tables["whole_labels"]
        return Data(lengths, tables["whole"], cut_tokens, ids, tables["starts"], *labels, packed, towers, in_packs)


def _labels(samples: Tokenised) -> Ints:
    return (samples.lengths - 1).clip(0).sum(axis=1) if samples.labels is None else samples.labels
