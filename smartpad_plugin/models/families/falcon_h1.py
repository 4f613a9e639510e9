"""Falcon-H1 runs Mamba beside attention in every layer, and multiplies its logits."""

from typing import Any

from ...hookspecs import hookimpl
from ...hooktypes import ATTENTION, ModelSupport


@hookimpl
def smartpad_model_support(model: Any) -> ModelSupport | None:
    config = model.config.get_text_config()
    if config.model_type != "falcon_h1":
        return None
    return ModelSupport(ATTENTION | {"hybrid"}, logit_scale=config.lm_head_multiplier, mixers=("Mixer",))
