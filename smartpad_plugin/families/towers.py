"""Vision-language models. Each function adds a model's towers to the description of its language model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ..hooktypes import Medium, ModelSupport

_QWEN_IMAGE = "pixel_values", "image_grid_thw"
_QWEN_VIDEO = "pixel_values_videos", "video_grid_thw", "second_per_grid_ts"


def _gemma3(support: ModelSupport, model: Any) -> ModelSupport:
    config = model.config
    patches = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
    image = Medium("image", config.image_token_id, ("pixel_values",), patches // config.mm_tokens_per_image)
    return replace(support, media=(image,), both_ways=True)


def _gemma4(support: ModelSupport, model: Any) -> ModelSupport:
    config, text = model.config, model.config.get_text_config()
    pooled = getattr(config.vision_config, "pooling_kernel_size", 1) ** 2

    def tokens(inputs: Mapping[str, Any]) -> Any:
        return (inputs["image_position_ids"] != -1).all(-1).sum(-1) // pooled

    media = (
        Medium("image", config.image_token_id, ("pixel_values", "image_position_ids"), pooled, tokens),
        Medium("video", config.video_token_id, ("pixel_values_videos", "video_position_ids"), moves=False),
        Medium("audio", config.audio_token_id, ("input_features", "input_features_mask"), moves=False),
    )
    both_ways = text.use_bidirectional_attention == "vision"
    return replace(support, logit_cap=text.final_logit_softcapping, media=media, both_ways=both_ways)


def _llava(support: ModelSupport, model: Any) -> ModelSupport:
    config = model.config

    def tokens(inputs: Mapping[str, Any]) -> Any:
        """Only Pixtral's images differ in size."""
        return (inputs["image_sizes"] // config.vision_config.patch_size).prod(-1) if "image_sizes" in inputs else None

    return replace(support, media=(Medium("image", config.image_token_id, ("pixel_values", "image_sizes"), 1, tokens),))


def _qwen(support: ModelSupport, model: Any) -> ModelSupport:
    merged = model.config.vision_config.spatial_merge_size**2

    def tokens(grid: str, inputs: Mapping[str, Any]) -> Any:
        return inputs[grid].prod(-1) // merged

    def positions(batch: Mapping[str, Any]) -> Any:
        if "mm_token_type_ids" not in batch:  # The model would count them as text, or refuse the batch.
            return None
        names = "input_ids", "attention_mask", "mm_token_type_ids", *_QWEN_IMAGE[1:], *_QWEN_VIDEO[1:]
        return model.base_model.get_rope_index(**{name: batch[name] for name in names if name in batch})[0]

    media = tuple(
        Medium(name, getattr(model.config, f"{name}_token_id"), fields, merged, partial(tokens, fields[1]))
        for name, fields in (("image", _QWEN_IMAGE), ("video", _QWEN_VIDEO))
    )
    return replace(support, media=media, positions=positions)


TOWERS: dict[str, Callable[[ModelSupport, Any], ModelSupport]] = {
    **{"gemma3": _gemma3, "gemma4": _gemma4, "llava": _llava},
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _qwen),
}
