"""Jamba, Bamba and Nemotron-H alternate Mamba with attention. Nemotron-H's feed-forward parts are layers too."""

from typing import Any

from ...hookspecs import hookimpl
from ...hooktypes import ATTENTION, ModelSupport


@hookimpl
def smartpad_model_support(model: Any) -> ModelSupport | None:
    config = model.config.get_text_config()
    if config.model_type not in ("jamba", "bamba", "nemotron_h"):
        return None
    return ModelSupport(ATTENTION | {"mamba", "linear_attention", "mlp", "moe"}, mixers=("Mixer",))
