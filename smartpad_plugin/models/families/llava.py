"""LLaVA, which also carries Pixtral."""

from typing import Any

from ...hookspecs import hookimpl
from ..support import ModelSupport


@hookimpl
def smartpad_model_support(model: Any) -> ModelSupport | None:
    config = model.config
    if config.model_type != "llava":
        return None
    return ModelSupport(media_tokens=(config.image_token_id,), image_fields=("pixel_values", "image_sizes"))
