"""Granite's models divide their logits."""

from typing import Any

from ...hookspecs import hookimpl
from ..support import ModelSupport


@hookimpl
def smartpad_model_support(model: Any) -> ModelSupport | None:
    config = model.config.get_text_config()
    if not config.model_type.startswith("granite"):
        return None
    return ModelSupport(logit_scale=1 / getattr(config, "logits_scaling", 1.0))
