"""Turns packs into padded rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...arrays import Ints
from ...errors import ConfigError
from ...planning.rounding import Rounding
from ..collation.fields import IGNORE_INDEX
from ..collation.text import pad_text
from .datasets import Part
from .padding import has_length

CUT_TOKENS = "smartpad_cut_tokens"

PACK_FIELDS = ("input_ids", "labels", "attention_mask", "position_ids")

_KEPT = ("input_ids", "labels")
# These describe one sample's layout, which a pack replaces.
_REBUILT = ("attention_mask", "position_ids", "cu_seq_lens_", "max_length_", "seq_idx", "length")


@dataclass(frozen=True)
class PackCollator:
    """Each sample goes through the trainer's own collator alone, so its labels are what they would be unpacked."""

    collate: Callable[..., Any]
    capacity: int
    rounding: Rounding
    pad_id: int
    restarts: bool
    """Whether positions restart at each sample. They carry the boundaries to the trainer."""
    counts_cuts: bool

    def __call__(self, packs: Sequence[list[Part]]) -> dict[str, Any]:
        rows = [self._row(parts) for parts in packs]
        lengths = [len(row["input_ids"]) for row in rows]
        # One width for all, because accelerate joins the ranks' batches of a stream.
        width = self.capacity if max(lengths) <= self.capacity else self.rounding.length(max(lengths))
        arrays = pad_text(rows, lengths, width, self.pad_id, 0, left=False) or {}
        batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
        if self.counts_cuts:
            batch[CUT_TOKENS] = torch.tensor([sum(p.stop - p.start for p in parts if p.start) for parts in packs])
        return batch

    def _row(self, parts: list[Part]) -> dict[str, Ints]:
        # An empty pack only keeps the ranks in step.
        pieces = [self.piece(part) for part in parts] or [(np.array([self.pad_id]), np.array([IGNORE_INDEX]))]
        row = {name: np.concatenate(field) for name, field in zip(_KEPT, zip(*pieces, strict=True), strict=True)}
        row["attention_mask"] = np.ones_like(row["input_ids"])
        if self.restarts:
            row["position_ids"] = np.concatenate([np.arange(len(ids)) for ids, _ in pieces])
            row["labels"][row["position_ids"] == 0] = IGNORE_INDEX
        return row

    def piece(self, part: Part) -> tuple[Ints, Ints]:
        whole = len(part.sample["input_ids"])
        sample = {
            name: value[part.start : part.stop] if has_length(value, whole) else value
            for name, value in part.sample.items()
        }
        if _is_packed(sample):
            raise ConfigError(
                "`smartpad.packing` was given rows that are packed already, and would let their samples attend to "
                "each other. Tokenise the data again (with a new `tokenized_path`), or remove it."
            )
        batch = self.collate([sample])
        others = [name for name, value in batch.items() if torch.is_tensor(value) and name not in _KEPT]
        if others := [name for name in others if not name.startswith(_REBUILT)]:
            raise ConfigError(f"`smartpad.packing` packs plain text, but batches hold {', '.join(others)}. Remove it.")
        if "labels" not in batch or batch["labels"].shape != batch["input_ids"].shape:
            raise ConfigError("`smartpad.packing` needs one label for each token. Add `labels`, or remove it.")
        real = batch["attention_mask"][0].numpy() != 0 if "attention_mask" in batch else slice(part.stop - part.start)
        return batch["input_ids"][0].numpy()[real], batch["labels"][0].numpy()[real]


def _is_packed(sample: Mapping[str, Any]) -> bool:
    positions = sample.get("position_ids")
    return positions is not None and bool((np.diff(np.asarray(positions)) <= 0).any())
