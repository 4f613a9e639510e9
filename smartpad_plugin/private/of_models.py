"""What the models of transformers and PEFT keep under private names."""

from contextlib import AbstractContextManager
from typing import Any

from ..patching import hold_attr

# Attributes of a module.
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
LOSS_FUNCTION = "_loss_function"
ADAPTER_STATE = ("_active_adapter", "_disable_adapters")
PROMPT_LEARNING_CONFIGS = "_peft_config"


def attention_of(config: Any) -> str | None:
    """The name of the implementation, such as `sdpa`."""
    return getattr(config, "_attn_implementation", None)


def attending_with(config: Any, name: str) -> AbstractContextManager[None]:
    return hold_attr(config, "_attn_implementation", name)


def declares_attention_interface(model: Any) -> bool:
    return bool(getattr(model, "_supports_attention_backend", False))
