"""Gemma 3 with its vision tower. The tokens of an image attend to each other both ways."""

from typing import Any

from ...hookspecs import hookimpl
from ...hooktypes import Medium, ModelSupport


@hookimpl
def smartpad_model_support(model: Any) -> ModelSupport | None:
    config = model.config
    if config.model_type != "gemma3":
        return None
    patches = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
    image = Medium("image", config.image_token_id, ("pixel_values",), patches // config.mm_tokens_per_image)
    return ModelSupport(media=(image,), both_ways=True)
