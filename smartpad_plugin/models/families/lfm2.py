"""LFM2 has a short convolution in place of attention in most layers."""

from typing import Any

from ...hookspecs import hookimpl
from ...hooktypes import ATTENTION, ModelSupport


@hookimpl
def smartpad_model_support(model: Any) -> ModelSupport | None:
    config = model.config.get_text_config()
    if not config.model_type.startswith("lfm2"):
        return None
    return ModelSupport(ATTENTION | {"conv"}, mixers=("ShortConv",))
