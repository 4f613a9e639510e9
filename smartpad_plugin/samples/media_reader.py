"""Takes a step's samples, with their images and videos, out of the batches of a vision-language model.

LLaMA-Factory gives a batch without an image a blank one, whose tokens are masked, so that the vision tower runs on
every rank. Such batches also hold token types and positions of several axes, which say nothing about plain text.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..arrays import Ints
from ..hooktypes import Medium
from .media import Item, Media
from .samples import Samples, Unsuitable

Batch = Mapping[str, Any]

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_ABOUT_MEDIA = (*_TOKEN_TYPES, "position_ids", "rope_deltas", "video_metadata")


@dataclass(frozen=True)
class MultimodalReader:
    """`take` reads batches of plain text. `positions_of` and `both_ways` are those of the model's family."""

    take: Callable[[Sequence[Any]], Samples]
    media: Sequence[Medium]
    positions_of: Callable[[Batch], torch.Tensor | None] | None
    both_ways: bool
    sharded: bool
    """Whether the ranks gather the tower's weights together, and so have to call it equally often in a pass."""
    refusal: str | None = None
    """Why only plain text may be taken."""

    def __call__(self, batches: Sequence[Any]) -> Samples:
        """Raises Unsuitable."""
        samples, holds = self.as_text(batches), self.holding_media(batches)
        text = [batch for batch, has in zip(batches, holds, strict=True) if not has]
        blanks = {medium: given for batch in text for medium in self.media if (given := _given(batch, medium))}
        if len(text) == len(batches):
            return replace(samples, blanks=blanks)
        if self.refusal:
            raise Unsuitable(self.refusal)

        media = self._media(batches, holds)
        if not any(medium.moves for medium in blanks):
            smallest = min(media.items, key=lambda item: len(item.places))
            blanks[smallest.medium] = smallest.inputs
        blanks |= {medium: given for medium in self.media if not medium.moves and (given := _given(batches[0], medium))}
        return replace(
            samples, media=media, blanks={medium: blanks[medium] for medium in self.media if medium in blanks}
        )

    def as_text(self, batches: Sequence[Any]) -> Samples:
        """Without all that is about media. Raises Unsuitable."""
        if not all(map(_has_rows, batches)):
            return self.take(batches)
        others = {*_ABOUT_MEDIA, *(name for medium in self.media for name in medium.fields)}
        return self.take([{name: value for name, value in batch.items() if name not in others} for batch in batches])

    def holding_media(self, batches: Sequence[Any]) -> list[bool]:
        """Whether a real token stands for media, has a type, or has a position of its own."""
        if not all(map(_has_rows, batches)):
            return [False] * len(batches)
        tokens = [medium.token for medium in self.media]
        return list(torch.stack([_differs_from_text(batch, tokens) for batch in batches]).tolist())

    def _media(self, batches: Sequence[Batch], holds: list[bool]) -> Media:
        offsets = np.cumsum([0, *(batch["input_ids"].numel() for batch in batches)])
        drawn = [(batch, offset) for batch, offset, has in zip(batches, offsets, holds, strict=False) if has]
        items = [item for batch, offset in drawn for item in self._items(batch, offset)]
        forms = {(item.medium, *((name, values.shape[1:]) for name, values in item.inputs.items())) for item in items}
        kinds = {item.medium for item in items}
        if not items or len(forms) > len(kinds):
            raise Unsuitable("the media of the batches do not have one form")
        if self.sharded and len(kinds) > 1:
            raise Unsuitable("a pass with both images and video would call the sharded tower twice")
        owners = np.full(offsets[-1], -1)
        for index, item in enumerate(items):
            owners[item.places] = index
        types = {
            name: torch.cat([_of_tokens(batch, name).flatten() for batch in batches])
            for name in _TOKEN_TYPES
            if any(name in batch for batch in batches)
        }
        return Media(items, owners, types, self._positions(batches, holds), self.both_ways)

    def _items(self, batch: Batch, offset: int) -> Iterator[Item]:
        ids, mask = torch.stack([batch["input_ids"], batch["attention_mask"].long()]).numpy()
        for medium in self.media:
            if not len(places := np.flatnonzero((ids == medium.token) & (mask != 0))):
                continue
            if not medium.moves:
                raise Unsuitable(f"the batches hold {medium.name}")
            given = _given(batch, medium)
            counts = _token_counts(medium, given, len(places))
            parts = {name: _split(name, values, counts * medium.patches_per_token) for name, values in given.items()}
            for index, own in enumerate(np.split(places, counts.cumsum()[:-1])):
                if own[0] // ids.shape[1] != own[-1] // ids.shape[1] or (ids == medium.token).sum() > len(places):
                    raise Unsuitable(f"the {medium.name} tokens do not match the {medium.name}s of their rows")
                yield Item(medium, {name: split[index] for name, split in parts.items()}, own + offset)

    def _positions(self, batches: Sequence[Batch], holds: list[bool]) -> torch.Tensor | None:
        """Those that the host gives, or that the model would work out from the host's rows."""
        found = [self._own_positions(batch) if has else None for batch, has in zip(batches, holds, strict=True)]
        if (axes := next((len(positions) for positions in found if positions is not None), None)) is None:
            return None
        plain = (_counting(batch["input_ids"]).expand(axes, *batch["input_ids"].shape) for batch in batches)
        return torch.cat(
            [(text if own is None else own.cpu()).flatten(1) for own, text in zip(found, plain, strict=True)], 1
        )

    def _own_positions(self, batch: Batch) -> torch.Tensor | None:
        if (given := batch.get("position_ids")) is None:
            return self.positions_of(batch) if self.positions_of else None
        if self.positions_of and given.ndim == 3:
            return given[-3:]  # A fourth axis comes first, and is only for attention.
        if given.shape != batch["input_ids"].shape or ((given != _counting(given)) & _real(batch)).any():
            raise Unsuitable("the batches have positions of their own")
        return None


def _has_rows(batch: Any) -> bool:
    if not isinstance(batch, Mapping):
        return False
    ids, mask = (getattr(batch.get(name), "shape", ()) for name in ("input_ids", "attention_mask"))
    return len(ids) == 2 and ids == mask


def _given(batch: Batch, medium: Medium) -> dict[str, torch.Tensor]:
    names = [name for name in medium.fields if batch.get(name) is not None]
    return {name: torch.as_tensor(batch[name]) for name in names}


def _token_counts(medium: Medium, given: Mapping[str, torch.Tensor], total: int) -> Ints:
    if medium.fields[0] not in given:
        raise Unsuitable(f"the batches hold {medium.name} tokens without `{medium.fields[0]}`")
    own, items = medium.tokens(given) if medium.tokens else None, len(given[medium.fields[0]])
    counts = np.full(items, total // max(items, 1)) if own is None else np.array(own.tolist())
    if counts.sum() != total or not counts.all():
        raise Unsuitable(f"the {medium.name} tokens do not match the {medium.name}s of their rows")
    return counts


def _split(name: str, values: torch.Tensor, patches: Ints) -> Sequence[torch.Tensor]:
    if len(values) not in (len(patches), patches.sum()):
        raise Unsuitable(f"`{name}` follows neither the items nor their patches")
    return list(values.split(1 if len(values) == len(patches) else patches.tolist()))


def _of_tokens(batch: Batch, name: str) -> torch.Tensor:
    ids = batch["input_ids"]
    if name in batch and getattr(batch[name], "shape", None) != ids.shape:
        raise Unsuitable(f"`{name}` does not follow the rows of `input_ids`")
    return batch[name] if name in batch else torch.zeros_like(ids)


def _counting(rows: torch.Tensor) -> torch.Tensor:
    return torch.arange(rows.shape[1])


def _real(batch: Batch) -> torch.Tensor:
    return batch["attention_mask"] != 0


def _differs_from_text(batch: Batch, media_tokens: Sequence[int]) -> torch.Tensor:
    ids = batch["input_ids"]
    found = torch.isin(ids, ids.new_tensor(media_tokens))
    plain = {"position_ids": _counting(ids), **dict.fromkeys(_TOKEN_TYPES, 0)}
    for name in plain.keys() & batch.keys():
        if getattr(batch[name], "shape", ())[-2:] != ids.shape:
            return found.new_ones(())
        found |= (batch[name] != plain[name]).reshape(-1, *ids.shape).any(0)
    return (found & _real(batch)).any()
