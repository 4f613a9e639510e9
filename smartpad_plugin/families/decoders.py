"""The built-in answer to `smartpad_model_support`. A family of language models is one entry."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.util import find_spec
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
    "kimi_linear|bailing_hybrid": ModelSupport(ATTENTION | {"linear_attention"}, mixers=("DeltaAttention",)),
    "lfm2.*": ModelSupport(ATTENTION | {"conv"}, mixers=("ShortConv",)),
    "mamba2?|falcon_mamba": ModelSupport(_MAMBA, mixers=("Mixer",), attends=False),
    "qwen3_next|qwen3_5.*": ModelSupport(ATTENTION | {"linear_attention"}, mixers=("GatedDeltaNet",)),
}
# For each kind of mixer, the modules of its fast kernels. Then the package that has each.
_KERNELS = {
    "GatedDeltaNet": ("fla", "causal_conv1d"),
    "DeltaAttention": ("fla", "causal_conv1d"),
    "Mixer": ("mamba_ssm", "causal_conv1d"),
    "MambaLayer": ("mamba_ssm", "causal_conv1d"),
    "ShortConv": ("causal_conv1d",),
}
_PACKAGES = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d", "mamba_ssm": "mamba-ssm"}
# The `forward` of each family's MLP takes the hidden states alone, and treats every token by itself.
_DENSE = "Llama Mistral Ministral Ministral3 Qwen2 Qwen3 Qwen3Next Qwen3_5 Qwen3VLText Gemma Gemma2 Gemma3 Gemma4Text"
_DENSE += " Phi3 Glm Glm4 Olmo2 Olmo3 Granite SmolLM3 Cohere Cohere2 Exaone4 Ernie4_5 HunYuanDenseV1 Lfm2 SeedOss"
KNOWN_MLPS = frozenset(f"{family}MLP" for family in _DENSE.split())
# Beside those, `config.dimensions` counts the weights of these, in which every layer has experts.
_WITH_EXPERTS = re.compile(r"mixtral|qwen3_moe|qwen3_(vl|5)_moe(_text)?|qwen3_next|gpt_oss|granitemoe|olmoe")
# Gemma 4's tables for each layer, and LFM2's narrower MLP.
_OTHER_SIZES = ("hidden_size_per_layer_input", "block_auto_adjust_ff_dim")
# Their norms are fused in the states' own type. Those of Gemma and Qwen3.5 are computed in float32.
_NORMS_LIKE_LLAMAS = re.compile(r"llama|mistral|ministral3?|mixtral|qwen2.*|qwen3(_moe|_vl.*)?")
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


def has_known_mlp(config: Mapping[str, Any]) -> bool:
    """Whether a model with this config will have one of `KNOWN_MLPS`."""
    family = re.sub(r"_|text", "", re.sub(r"^qwen2.*_vl.*", "qwen2", str(config.get("model_type"))))
    return family in re.sub(r"_|text", "", _DENSE.lower()).split() and not config.get("num_experts")


def has_known_sizes(config: Mapping[str, Any]) -> bool:
    """Whether its weights can be counted from this config."""
    is_listed = has_known_mlp(config) or _WITH_EXPERTS.fullmatch(str(config.get("model_type")))
    return bool(is_listed) and not any(map(config.get, _OTHER_SIZES))


def has_fusable_norms(config: Mapping[str, Any]) -> bool:
    """Whether its norms then keep no copy of their input."""
    return bool(_NORMS_LIKE_LLAMAS.fullmatch(str(config.get("model_type"))))


def missing_kernels(config: Mapping[str, Any]) -> str | None:
    """What to install for a hybrid with this config to train fast on a GPU, or None."""
    modules = [module for mixer in support_of_layers(config).mixers for module in _KERNELS[mixer]]
    if not (missing := [_PACKAGES[module] for module in modules if find_spec(module) is None]):
        return None
    return (
        "on a GPU, this model's recurrent layers are slow without their kernels, and take more memory. Unless the "
        f"run loads those from the Hub, install them: `pip install {' '.join(missing)}`."
    )


@hookimpl(trylast=True)
def smartpad_model_support(model: Any) -> ModelSupport:
    text = model.config.get_text_config()
    support = support_of_layers({"model_type": text.model_type, "layer_types": getattr(text, "layer_types", None)})
    if with_towers := TOWERS.get(model.config.model_type):
        return with_towers(support, model)
    scale = next((read(text) for start, read in _LOGIT_SCALES.items() if text.model_type.startswith(start)), 1.0)
    return replace(support, logit_scale=scale, logit_cap=getattr(text, "final_logit_softcapping", None))
