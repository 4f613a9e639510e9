"""Finds the parts of a model behind PEFT, value heads and distributed wrappers."""

from typing import Any

from transformers import PreTrainedModel


def unwrap_model(model: Any) -> Any:
    """The transformers model, or None if there is none."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def text_config(model: Any) -> Any:
    return unwrap_model(model).config.get_text_config()


def uses_flash_attention(config: Any) -> bool:
    return "flash" in str(config._attn_implementation)
