"""Gemma 4 with its towers. In the larger ones, the tokens of an image attend to each other both ways."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ...hookspecs import hookimpl
from ...hooktypes import Medium, ModelSupport


@hookimpl
def smartpad_model_support(model: Any) -> ModelSupport | None:
    config, text = model.config, model.config.get_text_config()
    if config.model_type != "gemma4":
        return None
    pooled = getattr(config.vision_config, "pooling_kernel_size", 1) ** 2
    media = (
        Medium(
            "image", config.image_token_id, ("pixel_values", "image_position_ids"), pooled, partial(_tokens, pooled)
        ),
        Medium("video", config.video_token_id, ("pixel_values_videos", "video_position_ids"), moves=False),
        Medium("audio", config.audio_token_id, ("input_features", "input_features_mask"), moves=False),
    )
    both_ways = text.use_bidirectional_attention == "vision"
    return ModelSupport(logit_cap=text.final_logit_softcapping, media=media, both_ways=both_ways)


def _tokens(pooled: int, inputs: Mapping[str, Any]) -> Any:
    return (inputs["image_position_ids"] != -1).all(-1).sum(-1) // pooled
