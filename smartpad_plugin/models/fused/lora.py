"""PEFT's LoRA layer under autocast, without a float32 copy of its input and without temporaries of its full width."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ...patching import class_name, shadow_attr
from ...private.of_torch import has_hooks, is_in_backward
from .stock import has_stock_forward

_LORA = "peft.tuners.lora.layer.Linear"


def is_plain_lora(module: Any) -> bool:
    """Quantised and FP8 layers have a class or a `forward` of their own."""
    is_lora = class_name(type(module)) == _LORA and has_stock_forward(module)
    return is_lora and type(module.base_layer).forward is nn.Linear.forward


class LoraForward:
    """Takes the place of one layer's `forward`."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._reads_weights = layer, False

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layer, stock = self._layer, type(self._layer).forward
        names = [name for name in layer.active_adapters if name in layer.lora_A]
        is_off = layer.disable_adapters or layer.merged or not names or not torch.is_autocast_enabled(x.device.type)
        if args or kwargs or is_off or any(name in getattr(layer, "lora_variant", ()) for name in names):
            return stock(layer, x, *args, **kwargs)
        if not is_in_backward():  # A checkpoint has to run again as it ran, whatever hooks there are by then.
            parts = [layer.base_layer, *(matrices[name] for name in names for matrices in (layer.lora_A, layer.lora_B))]
            self._reads_weights = all(map(_can_read_weight, parts))
        if self._reads_weights:
            return _from_weights(layer, names, x)
        with shadow_attr(layer, cast_input_dtype_enabled=False):  # Autocast would only cast it down again.
            return stock(layer, x)


def _from_weights(layer: Any, names: list[str], states: Tensor) -> Tensor:
    dtype, base, output = torch.get_autocast_dtype(states.device.type), layer.base_layer, None
    tokens = states.reshape(-1, states.shape[-1]).to(dtype)
    for name in names:
        down, up, scale = layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
        narrow = linear(layer.lora_dropout[name](tokens), down.weight, down.bias) * scale
        part = linear(narrow, up.weight, _bias(up, scale, base, with_base=output is None))
        output = part if output is None else output.add_(part)
    assert output is not None
    # The frozen product comes last, so that a checkpoint can stop before it. Autocast skips an operator in place.
    return output.addmm_(tokens, base.weight.to(dtype).T).view(*states.shape[:-1], output.shape[-1])


def _bias(up: nn.Linear, scale: float, base: nn.Linear, with_base: bool) -> Tensor | None:
    biases = [up.bias * scale] if up.bias is not None else []
    biases += [base.bias] if with_base and base.bias is not None else []
    return sum(biases[1:], biases[0]) if biases else None


def _can_read_weight(module: nn.Module) -> bool:
    """ZeRO-3, FSDP and offloading gather a weight in a hook, or in a `forward` of their own."""
    is_plain = type(module) is nn.Linear and "forward" not in vars(module) and not has_hooks(module)
    return is_plain and type(module.weight) in (nn.Parameter, Tensor)
