"""Finds the parts of a model behind PEFT, value heads and distributed wrappers."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from itertools import takewhile
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from ..patching import patch_attr
from ..private.of_models import attention_of
from ..private.of_torch import FSDP_MARKS
from ..protocols import Trainer

_POSITION_TABLES = ("wpe", "position_embeddings", "embed_positions", "positions_embed")


def find_model(model: nn.Module) -> PreTrainedModel | None:
    """The transformers model, if there is one."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def unwrap_model(model: nn.Module) -> PreTrainedModel:
    """Where the rules have shown that there is one."""
    own = find_model(model)
    assert own is not None
    return own


def wrappers_of(model: nn.Module) -> list[nn.Module]:
    """The modules around the transformers model, outermost first."""
    return list(takewhile(lambda module: not isinstance(module, PreTrainedModel), model.modules()))


def models_of(trainer: Trainer, model: nn.Module) -> list[nn.Module]:
    reference = getattr(trainer, "ref_model", None)
    return [model] if reference is None else [model, reference]


def text_config(model: nn.Module) -> PretrainedConfig:
    return unwrap_model(model).config.get_text_config()


def output_layer(model: nn.Module) -> Any:
    """The module that makes the logits, or None. PEFT has a copy of it for each adapter that trains it."""
    layer = unwrap_model(model).get_output_embeddings()
    if (copies := getattr(layer, "modules_to_save", None)) is None:
        return layer
    active = [copies[name] for name in layer.active_adapters if name in copies and not layer.disable_adapters]
    return active[0] if active else layer.original_module


def position_table(model: nn.Module) -> int | None:
    """How many tokens of a row the text model's table of positions holds, if it has one."""
    if (own := find_model(model)) is None:
        return None
    text = own if own.config.get_text_config() is own.config else own.get_decoder()
    sizes = [
        # RoBERTa counts on from its pad id, and BART from an offset.
        table.num_embeddings - getattr(table, "offset", 0 if table.padding_idx is None else table.padding_idx + 1)
        for name, table in text.named_modules()
        if isinstance(table, nn.Embedding) and name.rpartition(".")[2] in _POSITION_TABLES
    ]
    return min(sizes, default=None)


def with_hidden_states(output: Any, states: torch.Tensor) -> Any:
    """A backbone's output with other last hidden states."""
    if not isinstance(output, Mapping):
        return (states, *output[1:])
    # A value head reads only the last of them, and changing the others too would cost memory.
    changed = {"hidden_states": (states,)} if output.get("hidden_states") else {}
    return type(output)(**{**output, "last_hidden_state": states, **changed})


def pools(model: nn.Module) -> bool:
    """Whether it is a transformers model that predicts no next token, such as a classifier."""
    own = find_model(model)
    return own is not None and not own.can_generate()


def uses_cache(model: nn.Module, training: bool) -> bool:
    """Unless the caller says otherwise. Checkpointing turns it off."""
    is_checkpointed = training and unwrap_model(model).is_gradient_checkpointing
    return bool(getattr(text_config(model), "use_cache", False)) and not is_checkpointed


def has_experts(model: nn.Module) -> bool:
    return any("expert" in name for name, _ in model.named_modules())


def is_sharded(model: nn.Module) -> bool:
    """Whether the ranks run it together, under ZeRO-3, FSDP or tensor parallelism."""
    marks = ("ds_id", "placements", *FSDP_MARKS)
    return any(hasattr(weight, mark) for weight in model.parameters() for mark in marks)


def is_recurrent(model: nn.Module) -> bool:
    """Whether its language model has convolutional or recurrent layers."""
    return any(isinstance(module, nn.Conv1d | nn.RNNBase) for module in unwrap_model(model).get_decoder().modules())


def is_float32(model: nn.Module, device: torch.device) -> bool:
    tf32 = device.type == "cuda" and _allows_tf32()
    return not tf32 and all(weight.dtype in (torch.float32, torch.float64) for weight in model.parameters())


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # Reading the older switch raises once the newer one has been set.
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


def uses_flash_attention(config: PretrainedConfig | None) -> bool:
    return "flash" in str(attention_of(config))


def in_groups_of(attention: nn.Module, size: int) -> AbstractContextManager[None]:
    """Tell transformers' attention functions how many heads now share each key and value."""
    return patch_attr(attention, **{name: size for name in ["num_key_value_groups"] if hasattr(attention, name)})


def compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The type in which a matrix product with `tensor` would run here."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def engine_recipe(accelerator: Any) -> Any:
    """The settings of Transformer Engine, or None. Each name exists only in some versions of accelerate."""
    return getattr(accelerator, "te_recipe_handler", None) or getattr(accelerator, "fp8_recipe_handler", None)
