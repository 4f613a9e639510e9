"""Which fields of a batch run along the sequence, and what pads each."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from ...arrays import is_tensor

IGNORE_INDEX = -100

TEXT_FIELDS = frozenset({"input_ids", "attention_mask", "labels", "position_ids", "token_type_ids"})

_MASKS = {"assistant_masks", "completion_mask", "cross_attention_mask", "special_tokens_mask"}
_PER_TOKEN = TEXT_FIELDS | _MASKS | {"mm_token_type_ids", "seq_idx", "shift_labels"}
# TRL's preference trainers join a prompt to each of these by themselves, so padding the parts aligns nothing.
_PARTS = ("prompt_", "completion_")

_VISION = ("pixel_", "image_", "video_", "aspect_ratio", "rope_deltas", "second_per_grid", "tgt_sizes")
_AUDIO = ("audio_", "input_features", "feature_attention")
# Their second axis counts patches, frames or decoder tokens, and can equal the text's length by chance.
_NOT_TEXT_PREFIXES = (*_VISION, *_AUDIO, "decoder_")


def is_not_text(name: str) -> bool:
    return name.startswith(_NOT_TEXT_PREFIXES)


def is_per_token(name: str, value: Any) -> bool:
    """Whether the name says so. Labels that are floats are a classifier's."""
    return name in _PER_TOKEN and not (name == "labels" and value.is_floating_point())


def sets_of(batch: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The fields that go with each tensor of ids, by their prefix: none for the main set, or one such as `kl_`."""
    prefixes = [
        key.removesuffix("input_ids")
        for key, value in batch.items()
        if key.endswith("input_ids") and is_tensor(value) and value.ndim == 2
    ]
    sets = {}
    for prefix in prefixes:
        if not (is_not_text(prefix) or prefix.lower().endswith(_PARTS)):
            others = tuple(other for other in prefixes if len(other) > len(prefix))
            keys = [key for key in batch if key.startswith(prefix) and not key.startswith(others)]
            sets[prefix] = {key.removeprefix(prefix): batch[key] for key in keys}
    return sets


def fill_value(name: str, pad_id: int, pad_type_id: int = 0) -> int:
    """The value at padded positions. Positions have none: their tail counts up from 0."""
    if name == "input_ids":
        return pad_id
    if name == "token_type_ids":
        return pad_type_id
    return IGNORE_INDEX if name.endswith("labels") else 0


def text_tokenizer(tokenizer_or_processor: Any) -> Any:
    return getattr(tokenizer_or_processor, "tokenizer", tokenizer_or_processor)


def pad_id_of(*owners: Any) -> int:
    """The first pad id that a collator, tokenizer or config has. Padding is masked, so 0 serves where none has one."""
    ids = (getattr(owner, "pad_token_id", None) for owner in owners)
    return next((int(pad_id) for pad_id in ids if isinstance(pad_id, Integral) and int(pad_id) >= 0), 0)
