"""LLaVA, which also carries Pixtral."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ...hookspecs import hookimpl
from ...hooktypes import Medium, ModelSupport


@hookimpl
def smartpad_model_support(model: Any) -> ModelSupport | None:
    config = model.config
    if config.model_type != "llava":
        return None
    tokens = partial(_tokens, config.vision_config.patch_size)
    return ModelSupport(media=(Medium("image", config.image_token_id, ("pixel_values", "image_sizes"), 1, tokens),))


def _tokens(patch_size: int, inputs: Mapping[str, Any]) -> Any:
    """Only Pixtral's images differ in size."""
    return (inputs["image_sizes"] // patch_size).prod(-1) if "image_sizes" in inputs else None
