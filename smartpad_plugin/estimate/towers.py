"""Finds out for `smartpad plan --data` what the images and videos of a data set cost, without a model's weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import Ints
from ..families.towers import TOWERS
from ..hooktypes import ModelSupport
from ..plugins import create_manager
from ..trial.driver import MediaInfo


@dataclass(frozen=True)
class Towers:
    """The first three fields have an entry for each sample."""

    contents: Ints
    """Equal only for equal media, and 0 without any."""
    patches: Ints
    stays: NDArray[np.bool_]
    """Whether its media keep a micro-batch as the host made it."""
    media_tokens: Ints
    both_ways: bool
    blanks: Ints

    def of(self, samples: Ints) -> "Towers":
        return replace(self, contents=self.contents[samples], patches=self.patches[samples], stays=self.stays[samples])

    def with_contents(self, rows: Sequence[Ints]) -> list[Ints]:
        """The rows of these samples, with a second column that tells media apart. It counts as training does."""
        _, firsts, which = np.unique(self.contents, return_index=True, return_inverse=True)
        numbers = firsts[which].repeat(len(rows) // len(which))
        return [
            np.column_stack([ids, np.where(np.isin(ids, self.media_tokens), number, -1)])
            for ids, number in zip(rows, numbers, strict=True)
        ]


def towers_for(ids: NDArray[np.int32], lengths: Ints, media: MediaInfo) -> Towers:
    """`ids` holds all rows, end to end."""
    support, numbers = _support(media.model), {content: number for number, content in enumerate(media.contents, 1)}
    contents: Ints = np.fromiter((numbers[content] if content else 0 for content in media.contents), np.int64)
    ends, patches, stays = lengths.sum(axis=1).cumsum(), np.zeros_like(contents), np.zeros_like(contents, bool)
    for medium in support.media:
        owners = ends.searchsorted(np.flatnonzero(ids == medium.token), "right")
        patches += np.bincount(owners, minlength=len(ends)) * medium.patches_per_token
        stays[owners] |= not medium.moves
    tokens = np.array([medium.token for medium in support.media], np.int64)
    return Towers(contents, patches, stays, tokens, support.both_ways, np.array(media.blanks))


def _support(config: Any) -> ModelSupport:
    if config.model_type not in TOWERS:
        return ModelSupport()
    import torch
    from transformers import AutoModelForImageTextToText

    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)
    return create_manager().hook.smartpad_model_support(model=model)
