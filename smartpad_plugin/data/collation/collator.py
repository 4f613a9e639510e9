"""The collator that smartpad puts in the host's place."""

import copy
from collections.abc import Callable, MutableMapping, Sequence
from math import lcm
from typing import Any

import torch

from ...config.settings import read_multiple
from ...errors import ConfigError
from ...planning.rounding import Rounding
from .align import align_batch, is_aligned
from .fields import TEXT_FIELDS, pad_id_of, text_tokenizer
from .formats import BatchFormat
from .multiple import with_multiple
from .survey import Fills, copied, survey, undecided, unknown_fields
from .text import pad_text, text_lengths

_DEFAULT_MULTIPLE = 8


class SmartPadCollator:
    """Pads a batch to an aligned length. Masks and labels come from lengths, never from the pad id.

    Args:
        tokenizer: Gives the pad id and the padding side, which are read for each batch.
        pad_to_multiple_of: An integer, None for no rounding, or a plan's `rounding`. `auto` is 8 here, since a
            bare collator sees no model; `attach` detects the multiple.
        fallback: Collates the batches that are not plain text. Its result is aligned afterwards.
        fast: Whether plain text may bypass `fallback`.
        ignorable: Fields that leave a batch plain text as long as they are empty.
        relabel: Gets `fallback` and each batch that it has built, and fixes the labels in place.
        then: Gets each aligned batch, and returns the one to use.
    """

    def __init__(
        self,
        tokenizer: Any,
        pad_to_multiple_of: int | str | Rounding | None = "auto",
        *,
        fallback: Callable[..., Any] | None = None,
        fast: bool = True,
        ignorable: frozenset[str] = frozenset(),
        relabel: Callable[[Any, MutableMapping[str, Any]], None] | None = None,
        then: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        if not isinstance(pad_to_multiple_of, Rounding):
            multiple = read_multiple(pad_to_multiple_of)
            multiple = _DEFAULT_MULTIPLE if multiple == "auto" else multiple
            pad_to_multiple_of = Rounding(multiple, multiple)
        self.tokenizer = tokenizer
        self.rounding = pad_to_multiple_of
        self.fast = fast
        self.ignorable = ignorable
        self.relabel = relabel
        self.then = then
        self.batch_format = BatchFormat()
        self.fills: Fills = {}
        self.host_multiple: int | None = None
        """What `fallback` rounded to before smartpad took that over."""
        self.fallback = fallback

    def with_format(self, batch_format: BatchFormat) -> "SmartPadCollator":
        changed = copy.copy(self)
        changed.batch_format = batch_format
        return changed

    @property
    def pad_to_multiple_of(self) -> int:
        rounding = self.batch_format.kept or self.rounding
        return lcm(rounding.fixed or rounding.multiple, (self.batch_format.kept and self.host_multiple) or 1)

    def __call__(self, features: Sequence[Any]) -> Any:
        if not len(features):
            raise ValueError("smartpad: cannot collate an empty batch.")
        batch = self.pad(features)
        if not isinstance(batch, MutableMapping):
            return batch
        self.batch_format.finish(batch, len(features))
        return self.then(dict(batch)) if self.then else batch

    def pad(self, features: Sequence[Any]) -> Any:
        tokenizer = text_tokenizer(self.tokenizer)
        with self.batch_format.setting_side(tokenizer):
            return self._pad(features, tokenizer)

    def _pad(self, features: Sequence[Any], tokenizer: Any) -> Any:
        pad_id = getattr(tokenizer, "pad_token_id", None)
        pad_type_id = getattr(tokenizer, "pad_token_type_id", 0)
        left = getattr(tokenizer, "padding_side", "right") == "left"

        lengths = text_lengths(features, self.ignorable) if self.fast and not self.batch_format.kept else None
        # Whether packed samples see each other depends on a mask, which some collators add and others do not.
        if lengths and not (self.fallback and "position_ids" in features[0] and "attention_mask" not in features[0]):
            if pad_id is None:
                raise ConfigError("the tokenizer has no `pad_token`. Call ensure_pad_token(tokenizer) first.")
            width = self.rounding.batch_length(max(lengths), min(lengths) == max(lengths), self.batch_format.is_frugal)
            if arrays := pad_text(features, lengths, width, pad_id, pad_type_id, left):
                return {name: torch.from_numpy(array) for name, array in arrays.items()}
        if self.fallback is None:
            raise ValueError(
                f"smartpad: each sample needs `input_ids`, and may hold only {', '.join(sorted(TEXT_FIELDS))}, "
                "with one integer per token. Remove other columns, or pass a collator for them as `fallback`."
            )
        return self._through_fallback(features, tokenizer, self.batch_format.kept)

    def _through_fallback(self, features: Sequence[Any], tokenizer: Any, kept: Rounding | None) -> Any:
        assert self.fallback is not None
        batch_format, rounding = self.batch_format, kept or self.rounding
        collate = with_multiple(self.fallback, self.host_multiple) if kept and self.host_multiple else self.fallback
        batch = collate(copied(features))
        if not isinstance(batch, MutableMapping):
            return batch
        unknown = [name for name in unknown_fields(batch) if name not in self.fills]
        if unknown and batch_format.required and not kept:
            return self._through_fallback(features, tokenizer, batch_format.required)
        if unknown and not is_aligned(batch, rounding):
            self.learn_fields(features)
            if kept and (unknown := [name for name in unknown if name not in self.fills]):
                raise undecided(unknown[0], rounding.multiple)
        if self.relabel:
            self.relabel(collate, batch)
        others = {name: batch.pop(name) for name, fill in self.fills.items() if fill is None and name in batch}
        pad_id = pad_id_of(collate, tokenizer) if batch_format.pad_id is None else batch_format.pad_id
        # TRL's collators take a pad id in place of a tokenizer, and ignore its side.
        left = getattr(tokenizer, "padding_side", "right") == "left" and not hasattr(self.fallback, "pad_token_id")
        pad_type_id = getattr(tokenizer, "pad_token_type_id", 0)
        align_batch(
            batch,
            rounding,
            pad_id,
            pad_type_id,
            None if batch_format.at_end else left,
            self.fills,
            batch_format.is_frugal,
        )
        batch_format.move_padding(batch)
        batch.update(others)
        return batch

    def learn_fields(self, samples: Sequence[Any]) -> None:
        """Find out from these samples which fields of `fallback` have a value for each token."""
        assert self.fallback is not None
        self.fills.update(survey(self.fallback, samples, (self.batch_format.kept or self.rounding).multiple))

    # Hosts and their plugins read and set options on whatever the trainer holds as its collator.
    def __getattr__(self, name: str) -> Any:
        fallback = self.__dict__.get("fallback")
        if fallback is None or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(fallback, name)

    def __setattr__(self, name: str, value: Any) -> None:
        fallback = self.__dict__.get("fallback")
        if name not in self.__dict__ and hasattr(fallback, name):
            setattr(fallback, name, value)
        else:
            super().__setattr__(name, value)
