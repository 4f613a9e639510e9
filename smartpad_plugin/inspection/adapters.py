"""The PEFT methods that smartpad has read. Each of these treats every token by itself, and keeps no state.

Others do not: VeLoRA takes a projection from the mean of a call's tokens, and AdaLoRA adds a term to each call's loss.
"""

from typing import Any

from torch import nn

from ..private.of_models import PROMPT_LEARNING_CONFIGS

METHODS = frozenset({"LORA", "OFT", "IA3", "LOHA", "LOKR", "VERA", "LN_TUNING", "TRAINABLE_TOKENS"})
# aLoRA works row by row, for which there is a rule of its own.
_LORA_VARIANTS = ("Dora", "QALora", "MiCA", "BdLora", "ALora")


def adapter_configs(model: nn.Module) -> list[Any]:
    names = "peft_config", PROMPT_LEARNING_CONFIGS
    held = (vars(module).get(name) or {} for module in model.modules() for name in names)
    return [config for configs in held for config in configs.values()]


def unread_adapter(model: nn.Module) -> str | None:
    """The name of a method or a variant of LoRA that the model has, and that is not among these."""
    methods = (str(getattr(config.peft_type, "value", config.peft_type)) for config in adapter_configs(model))
    variants = (
        type(variant) for module in model.modules() for variant in vars(module).get("lora_variant", {}).values()
    )
    unread = [method for method in methods if method not in METHODS]
    unread += [
        cls.__name__
        for cls in variants
        if not (cls.__module__.startswith("peft.") and cls.__name__.startswith(_LORA_VARIANTS))
    ]
    return next(iter(unread), None)
