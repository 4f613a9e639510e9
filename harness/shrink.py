"""Builds a tiny random model of any causal type in transformers, from the type's default config."""

import inspect
import re
from copy import deepcopy
from typing import Any

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .shrink_rules import (
    ALWAYS,
    BY_NAME,
    LATENT_ATTENTION,
    LAYER_COUNTS,
    LONGEST,
    OVERRIDES,
    POSITION_TABLES,
    ROTARY_POSITIONS,
    WEIGHT_SCALE,
    WINDOW,
)

CAUSAL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MOST_PARAMETERS = 5_000_000


def tiny_model(model_type: str) -> Any:
    """The same float32 model on every call. Raises whatever transformers does if the type cannot be shrunk."""
    with torch.device("meta"):
        size = sum(weight.numel() for weight in _build(model_type).parameters())
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = _build(model_type)
    for weight in model.parameters():
        # A gate or a bias that starts at zero would hide what its branch does with padding.
        if weight.is_floating_point() and not weight.any():
            torch.nn.init.normal_(weight, std=WEIGHT_SCALE)
    return model


def _build(model_type: str) -> Any:
    # Not through the Auto classes: flash-linear-attention registers its own models there as mamba, mamba2 and bitnet.
    config_class = getattr(transformers, CONFIG_MAPPING_NAMES[model_type])
    model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    config = config_class(**_arguments(config_class()))
    config = config if isinstance(config, model_class.config_class) else config.get_text_config(decoder=True)
    return model_class._from_config(config, dtype=torch.float32)


def _arguments(default: Any) -> dict[str, Any]:
    """Only what must change, so that the config derives the rest from the new sizes."""
    stored_as = {name: default.attribute_map.get(name, name) for name in inspect.signature(type(default)).parameters}
    values = {name: vars(default)[stored] for name, stored in stored_as.items() if stored in vars(default)}
    arguments: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, transformers.PretrainedConfig):
            arguments[name] = type(value)(**_arguments(value))
        elif _is_number(value) and value and (small := _by_name(name)) is not None:
            arguments[name] = small
    arguments |= {name: value for name, value in ALWAYS.items() if name in values}
    if values.get("kv_lora_rank"):
        arguments |= {name: value for name, value in LATENT_ATTENTION.items() if name in values}
    overrides = OVERRIDES.get(type(default).__name__.removesuffix("Config"), {})
    return {**arguments, **_layers(values), **_positions(values), **deepcopy(overrides)}


def _by_name(name: str) -> float | None:
    return next((value for pattern, value in BY_NAME.items() if re.fullmatch(pattern, name)), None)


def _layers(values: dict[str, Any]) -> dict[str, Any]:
    """The first layer of each kind, and at least two layers. A list as long as the model describes its layers."""
    counts = [name for name, value in values.items() if re.fullmatch(LAYER_COUNTS, name) and _is_number(value)]
    if not counts:
        return {}
    depth = values[counts[0]]
    lists = {name: value for name, value in values.items() if _describes_layers(name, value, depth)}
    kinds = list(zip(*lists.values(), strict=True))
    kept = sorted({kinds.index(kind) for kind in kinds}) or [0]
    kept = kept * 2 if len(kept) == 1 else kept
    layers = {name: [each[index] for index in kept] for name, each in lists.items()}
    if values.get("sliding_window") and set(layers.get("layer_types", ())) == {"full_attention"}:
        layers["layer_types"][0] = "sliding_attention"  # No layer would use the window.
    return {**dict.fromkeys(counts, len(kept)), **layers}


def _describes_layers(name: str, value: Any, depth: int) -> bool:
    holds_indices = value == list(range(depth))
    return isinstance(value, list) and len(value) == depth and not holds_indices and not name.endswith("token_id")


def _positions(values: dict[str, Any]) -> dict[str, Any]:
    rope = values.get("rope_parameters")
    if not rope:
        return {name: LONGEST for name in POSITION_TABLES if _is_number(values.get(name)) and values[name] > 0}
    positions: dict[str, Any] = {name: ROTARY_POSITIONS for name in POSITION_TABLES if name in values}
    if "original_max_position_embeddings" in rope:
        scaling = {"factor": ROTARY_POSITIONS / WINDOW} if "factor" in rope else {}
        positions["rope_parameters"] = {**rope, **scaling, "original_max_position_embeddings": WINDOW}
    return positions


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
