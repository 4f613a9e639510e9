"""Finds plain text in the batches of a vision-language model.

LLaMA-Factory gives a batch without an image a blank one, whose tokens are masked, so that the vision tower runs on
every rank. Such batches also hold token types and positions of several axes, which say nothing about plain text.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_ABOUT_MEDIA = (*_TOKEN_TYPES, "position_ids", "rope_deltas")


def is_plain_text(batches: Sequence[Mapping[str, Any]], media_tokens: Sequence[int]) -> bool:
    """Whether no real token stands for media, has a type, or has a position of its own. Waits for the device once."""
    return not bool(torch.stack([_differs_from_text(batch, media_tokens) for batch in batches]).any())


def without_media(batch: Mapping[str, Any], image_fields: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in batch.items() if name not in (*_ABOUT_MEDIA, *image_fields)}


def _differs_from_text(batch: Mapping[str, Any], media_tokens: Sequence[int]) -> torch.Tensor:
    ids = batch["input_ids"]
    found = torch.isin(ids, ids.new_tensor(media_tokens))
    plain = {"position_ids": torch.arange(ids.shape[1], device=ids.device), **dict.fromkeys(_TOKEN_TYPES, 0)}
    for name in plain.keys() & batch.keys():
        if getattr(batch[name], "shape", ())[-2:] != ids.shape:
            return found.new_ones(())
        found |= (batch[name] != plain[name]).reshape(-1, *ids.shape).any(0)
    return (found & (batch["attention_mask"] != 0)).any()
