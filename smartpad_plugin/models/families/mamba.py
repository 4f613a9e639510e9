"""Mamba, Mamba2 and FalconMamba have no attention."""

from typing import Any

from ...hookspecs import hookimpl
from ...hooktypes import ModelSupport


@hookimpl
def smartpad_model_support(model: Any) -> ModelSupport | None:
    config = model.config.get_text_config()
    if config.model_type not in ("mamba", "mamba2", "falcon_mamba"):
        return None
    return ModelSupport(frozenset({"mamba", "linear_attention"}), mixers=("Mixer",), attends=False)
