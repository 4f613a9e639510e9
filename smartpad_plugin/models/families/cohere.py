"""Cohere's models multiply their logits."""

from typing import Any

from ...hookspecs import hookimpl
from ...hooktypes import ModelSupport


@hookimpl
def smartpad_model_support(model: Any) -> ModelSupport | None:
    config = model.config.get_text_config()
    if not config.model_type.startswith("cohere"):
        return None
    return ModelSupport(logit_scale=getattr(config, "logit_scale", 1.0))
