"""The images and videos of a step. Each is tied to the tokens that stand for it, and goes wherever they go."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..arrays import Ints
from ..device.copies import to_device
from ..hooktypes import Medium

Blanks = Mapping[Medium, Mapping[str, torch.Tensor]]
"""What a tower can run on in a pass that has nothing for it."""

_COMPARED_AT_FIRST = 64


class Parts(tuple[torch.Tensor, ...]):
    """An input that is joined only when its pass runs, since all passes of a step are held at once."""


def with_parts_joined(inputs: Mapping[str, Any]) -> dict[str, Any]:
    joined = {
        name: torch.cat(parts) if parts[1:] else parts[0] for name, parts in inputs.items() if isinstance(parts, Parts)
    }
    return {**inputs, **joined}


@dataclass(frozen=True, eq=False)
class Item:
    """One image or video."""

    medium: Medium
    inputs: dict[str, torch.Tensor]
    places: Ints
    """Of its tokens, among the step's."""


@dataclass(frozen=True)
class Media:
    items: list[Item]
    owners: Ints
    """For each of the step's tokens, the item that it stands for, or -1."""
    types: dict[str, torch.Tensor]
    """The fields that tell a model which tokens are media, each as one long vector."""
    positions: torch.Tensor | None
    """[axes, tokens], for a model that counts an image's positions by its rows and columns."""
    both_ways: bool
    """Whether the tokens of an image attend to each other in both directions."""

    def patches(self, starts: Ints, lengths: Ints) -> Ints:
        """How many positions the tower computes for each of these rows."""
        per_token = np.array([*(item.medium.patches_per_token for item in self.items), 0])
        before = np.append(0, per_token[self.owners].cumsum())
        return before[starts + lengths] - before[starts]

    def contents(self, ids: Ints) -> Ints:
        """For each token, a number that is the same only for equal items. So rows never fork within an item."""
        firsts: list[int] = []
        alike: dict[tuple[Medium, bytes, bytes], list[int]] = {}
        for index, (item, glimpse) in enumerate(zip(self.items, self._glimpses(), strict=True)):
            around = ids[item.places[0] : item.places[-1] + 1]  # A video has time stamps between its frames.
            known = alike.setdefault((item.medium, around.tobytes(), glimpse.tobytes()), [])
            firsts.append(next((other for other in known if _are_equal(self.items[other], item)), index))
            known += [index] * (firsts[-1] == index)
        return np.array([*firsts, -1])[self.owners]

    def held_by(self, source: Ints) -> list[Item]:
        """The items of a pass, in its order. `source` says which token goes to each position, or -1 for padding."""
        owners = self.owners[source[source >= 0]]
        return [self.items[owner] for owner in dict.fromkeys(owners[owners >= 0].tolist())]

    def inputs(self, source: Ints, text_positions: torch.Tensor) -> dict[str, Any]:
        """What the model needs besides the ids of such a pass. Nothing if it holds only text."""
        if not (items := self.held_by(source)):
            return {}
        index = torch.from_numpy(source)
        found: dict[str, Any] = {name: values[index].masked_fill_(index < 0, 0) for name, values in self.types.items()}
        for name in dict.fromkeys(name for item in items for name in item.inputs):
            found[name] = Parts(item.inputs[name] for item in items if name in item.inputs)
        if self.positions is not None:
            # The first axis is the one by which attention tells the samples of a row apart.
            plain = text_positions.expand_as(index)
            found["position_ids"] = torch.cat([plain[None], self.positions[:, index].where(index >= 0, plain)])
        return found

    def _glimpses(self) -> np.ndarray:
        """A few pixels of each item, which tell most of them apart. Waits for the device once."""
        pixels = [next(iter(item.inputs.values())).flatten() for item in self.items]
        places = (np.linspace(0, len(image) - 1, _COMPARED_AT_FIRST, dtype=np.int64) for image in pixels)
        spread = [image[to_device(own, image.device)].float() for image, own in zip(pixels, places, strict=True)]
        return torch.stack(spread).cpu().numpy()


def _are_equal(first: Item, second: Item) -> bool:
    return all(torch.equal(values, second.inputs[name]) for name, values in first.inputs.items())
