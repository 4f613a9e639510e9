"""Learns from a collator which of its fields run along the sequence, and what it pads them with."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...errors import ConfigError
from ..randomness import same_random_state
from .fields import fill_value, is_not_text, is_per_token, sets_of

Fills = dict[str, float | None]
"""For each field, its value at padding, or None if it does not run along the sequence."""

_REMEDY = "Have the collator pad to that multiple itself, or remove the field."


def unknown_fields(batch: Mapping[str, Any]) -> list[str]:
    """The tensors that may run along the sequence, since they are as wide as the ids, and whose name does not tell."""
    return [
        prefix + name
        for prefix, fields in sets_of(batch).items()
        for name, value in fields.items()
        if _is_open(name, value) and not is_per_token(name, value) and fields["input_ids"].shape[1] in value.shape[1:]
    ]


def copied(samples: Sequence[Any]) -> Sequence[Any]:
    """For a collator that may get them again. Axolotl's pads a sample's labels in place, and others pop its images."""
    if not (isinstance(samples, list | tuple) and all(type(sample) is dict for sample in samples)):
        return samples
    return [
        {name: list(value) if type(value) is list else value for name, value in sample.items()} for sample in samples
    ]


def survey(collate: Callable[..., Any], samples: Sequence[Any], multiple: int) -> Fills:
    """Collates the samples together and one by one. Tells nothing if all of these batches are equally wide."""
    with same_random_state():
        batches = [collate(copied(group)) for group in (list(samples), *([sample] for sample in samples))]
    if not all(isinstance(batch, Mapping) and batch.keys() == batches[0].keys() for batch in batches):
        return {}
    fills: Fills = {}
    for prefix, fields in sets_of(batches[0]).items():
        widths = [batch[f"{prefix}input_ids"].shape[1] for batch in batches]
        for name, value in fields.items():
            if len(set(widths)) == 1 or not _is_open(name, value) or (is_per_token(name, value) and name != "labels"):
                continue
            shapes = [batch[prefix + name].shape for batch in batches]
            axes = range(1, min(map(len, shapes)))
            gaps = [{shape[axis] - width for shape, width in zip(shapes, widths, strict=True)} for axis in axes]
            if gaps[:1] == [{0}] and all(len(other) > 1 for other in gaps[1:]):
                fills[prefix + name] = _fill(name, value, fields.get("attention_mask"))
            elif any(len(gap) == 1 for gap in gaps):
                raise ConfigError(
                    f"batches have to be padded to a multiple of {multiple}, but their `{prefix + name}` follows the "
                    f"sequence in a way that smartpad cannot pad. {_REMEDY}"
                )
            else:
                fills[prefix + name] = None
    return fills


def undecided(field: str, multiple: int) -> ConfigError:
    return ConfigError(
        f"batches have to be padded to a multiple of {multiple}, but smartpad cannot tell whether their `{field}` "
        f"has a value for each token: it is as wide as `input_ids`, and all samples are equally long. {_REMEDY}"
    )


def _is_open(name: str, value: Any) -> bool:
    return bool(torch.is_tensor(value) and value.ndim > 1 and not is_not_text(name))


def _fill(name: str, value: torch.Tensor, mask: Any) -> float:
    if not is_per_token(name, value) and torch.is_tensor(mask) and mask.shape == value.shape[:2]:
        found = value[mask == 0].unique()
        if len(found) == 1:
            return float(found[0]) if value.is_floating_point() else int(found[0])
    return fill_value(name, 0)
