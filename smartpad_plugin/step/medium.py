"""How a model takes images, video or audio. A model family describes each kind, without torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Medium:
    """One kind of input that goes through a tower, whose output takes the place of tokens.

    Args:
        name: `image`, `video` or `audio`. The backbone's `get_<name>_features` takes the fields by their names.
        token: The id that stands for it in a row.
        fields: The inputs that describe it. Each has a line for every item, or for every patch.
        patches_per_token: How many positions the tower computes for one such token.
        tokens: Gets those of the fields that a batch has, and returns how many tokens each item stands for. Without
            it, or where it returns None, all items are equally long.
        moves: False leaves every micro-batch that holds this kind as the host made it.
    """

    name: str
    token: int
    fields: tuple[str, ...]
    patches_per_token: int = 1
    tokens: Callable[[Mapping[str, Any]], Any] | None = None
    moves: bool = True
