"""Qwen3-Next and Qwen3.5 have a gated delta net in place of attention in most layers. Qwen3.5 has a vision tower."""

from typing import Any

from ...hookspecs import hookimpl
from ...hooktypes import ATTENTION, ModelSupport
from .qwen_vl import with_tower


@hookimpl
def smartpad_model_support(model: Any) -> ModelSupport | None:
    config = model.config.get_text_config()
    if not config.model_type.startswith(("qwen3_next", "qwen3_5")):
        return None
    support = ModelSupport(ATTENTION | {"linear_attention"}, mixers=("GatedDeltaNet",))
    return support if config is model.config else with_tower(support, model)
