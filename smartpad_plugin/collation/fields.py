"""Which fields of a batch run along the sequence, and what pads each."""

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
