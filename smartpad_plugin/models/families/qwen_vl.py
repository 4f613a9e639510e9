"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ...hookspecs import hookimpl
from ...hooktypes import Medium, ModelSupport

_IMAGE = "pixel_values", "image_grid_thw"
_VIDEO = "pixel_values_videos", "video_grid_thw", "second_per_grid_ts"


@hookimpl
def smartpad_model_support(model: Any) -> ModelSupport | None:
    if model.config.model_type not in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"):
        return None
    return with_tower(ModelSupport(), model)


def with_tower(support: ModelSupport, model: Any) -> ModelSupport:
    config = model.config
    merged = config.vision_config.spatial_merge_size**2
    media = tuple(
        Medium(name, getattr(config, f"{name}_token_id"), fields, merged, partial(_tokens, fields[1], merged))
        for name, fields in (("image", _IMAGE), ("video", _VIDEO))
    )
    return replace(support, media=media, positions=partial(_positions, model))


def _tokens(grid: str, merged: int, inputs: Mapping[str, Any]) -> Any:
    return inputs[grid].prod(-1) // merged


def _positions(model: Any, batch: Mapping[str, Any]) -> Any:
    if "mm_token_type_ids" not in batch:  # The model would count them as text, or refuse the batch.
        return None
    names = "input_ids", "attention_mask", "mm_token_type_ids", *_IMAGE[1:], *_VIDEO[1:]
    return model.base_model.get_rope_index(**{name: batch[name] for name in names if name in batch})[0]
