"""Which fields of a batch run along the sequence, and what pads each."""

from typing import Any

IGNORE_INDEX = -100

TEXT_FIELDS = frozenset({"input_ids", "attention_mask", "labels", "position_ids", "token_type_ids"})

# Their second axis counts patches, frames or decoder tokens, and can equal the text's length by chance.
_FOREIGN_PREFIXES = (
    "pixel_",
    "image_",
    "video_",
    "audio_",
    "aspect_ratio",
    "input_features",
    "feature_attention",
    "rope_deltas",
    "second_per_grid",
    "tgt_sizes",
    "decoder_",
)


def is_foreign(name: str) -> bool:
    return name.startswith(_FOREIGN_PREFIXES)


def fill_value(name: str, pad_id: int, pad_type_id: int = 0) -> int:
    """The value at padded positions. Positions have none: their tail counts up from 0."""
    if name == "input_ids":
        return pad_id
    if name == "token_type_ids":
        return pad_type_id
    return IGNORE_INDEX if name.endswith("labels") else 0


def text_tokenizer(tokenizer_or_processor: Any) -> Any:
    return getattr(tokenizer_or_processor, "tokenizer", tokenizer_or_processor)


def pad_id_of(collator: Any, tokenizer: Any) -> int:
    """The id that a collator pads with. Padding is masked, so any id serves where there is no pad token."""
    ids = (getattr(owner, "pad_token_id", None) for owner in (collator, tokenizer))
    return next((int(pad_id) for pad_id in ids if pad_id is not None), 0)
