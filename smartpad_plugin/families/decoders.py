"""The built-in answer to `smartpad_model_support`. A family of language models is one entry."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ..hookspecs import hookimpl
from ..hooktypes import ATTENTION, ModelSupport
from .towers import TOWERS

_MAMBA = frozenset({"mamba", "linear_attention"})
_HYBRIDS = {
    "falcon_h1": ModelSupport(ATTENTION | {"hybrid"}, mixers=("Mixer",)),
    "granitemoehybrid": ModelSupport(ATTENTION | _MAMBA, mixers=("MambaLayer",)),
    # Nemotron-H's feed-forward parts are layers too.
    "jamba|bamba|nemotron_h": ModelSupport(ATTENTION | _MAMBA | {"mlp", "moe"}, mixers=("Mixer",)),
    "lfm2.*": ModelSupport(ATTENTION | {"conv"}, mixers=("ShortConv",)),
    "mamba2?|falcon_mamba": ModelSupport(_MAMBA, mixers=("Mixer",), attends=False),
    "qwen3_next|qwen3_5.*": ModelSupport(ATTENTION | {"linear_attention"}, mixers=("GatedDeltaNet",)),
}
_LOGIT_SCALES: dict[str, Callable[[Any], float]] = {
    "cohere": lambda config: getattr(config, "logit_scale", None) or 1.0,
    "falcon_h1": lambda config: config.lm_head_multiplier,
    "granite": lambda config: 1 / getattr(config, "logits_scaling", 1.0),
}


def support_of_layers(config: Mapping[str, Any]) -> ModelSupport:
    """Describe the layers of the language model that has this config."""
    kinds = config.get("layer_types")
    only_attention = isinstance(kinds, list) and all(str(kind) in ATTENTION for kind in kinds)
    found = (support for types, support in _HYBRIDS.items() if re.fullmatch(types, str(config.get("model_type"))))
    return ModelSupport() if only_attention else next(found, ModelSupport())


@hookimpl(trylast=True)
def smartpad_model_support(model: Any) -> ModelSupport:
    text = model.config.get_text_config()
    support = support_of_layers({"model_type": text.model_type, "layer_types": getattr(text, "layer_types", None)})
    if with_towers := TOWERS.get(model.config.model_type):
        return with_towers(support, model)
    scale = next((read(text) for start, read in _LOGIT_SCALES.items() if text.model_type.startswith(start)), 1.0)
    return replace(support, logit_scale=scale, logit_cap=getattr(text, "final_logit_softcapping", None))
