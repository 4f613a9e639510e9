from typing import Any

from smartpad_plugin import ModelSupport, hookimpl


@hookimpl
def smartpad_model_support(model: Any) -> ModelSupport | None:
    if model.config.model_type != "olmo_hybrid":
        return None
    return ModelSupport(frozenset({"full_attention", "linear_attention"}), mixers=("GatedDeltaNet",))
