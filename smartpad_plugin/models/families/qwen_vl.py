"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL."""

from dataclasses import replace
from typing import Any

from ...hookspecs import hookimpl
from ..support import ModelSupport


@hookimpl
def smartpad_model_support(model: Any) -> ModelSupport | None:
    config = model.config
    if config.model_type not in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"):
        return None
    return with_tower(ModelSupport(), config)


def with_tower(support: ModelSupport, config: Any) -> ModelSupport:
    tokens = config.image_token_id, config.video_token_id
    return replace(support, media_tokens=tokens, image_fields=("pixel_values", "image_grid_thw"))
