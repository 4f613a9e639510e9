"""Granite's models divide their logits, and Granite 4 has Mamba in place of attention in most layers."""

from typing import Any

from ...hookspecs import hookimpl
from ...hooktypes import ATTENTION, ModelSupport


@hookimpl
def smartpad_model_support(model: Any) -> ModelSupport | None:
    config = model.config.get_text_config()
    if not config.model_type.startswith("granite"):
        return None
    scale = 1 / getattr(config, "logits_scaling", 1.0)
    if recurrent := {"mamba", "linear_attention"}.intersection(getattr(config, "layer_types", None) or ()):
        return ModelSupport(ATTENTION | recurrent, logit_scale=scale, mixers=("MambaLayer",))
    return ModelSupport(logit_scale=scale)
