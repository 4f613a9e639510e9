"""Lets the probe run a model without leaving a trace."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..data.randomness import same_random_state
from ..models.parts import unwrap_model
from ..private.of_models import CHECKPOINT_FUNCTION
from ..private.of_torch import hooks_of_weight, put_buffer
from ..private.of_trainers import forget_zero_trace

_TORCHAO_LAYERS = ("Float8Linear", "MXLinear", "MXFP8Linear", "Float8BlockwiseLinear", "NVFP4Linear")
_NOISE = re.compile("dropout|pdrop|layerdrop|drop_p|drop_rate|jitter")
# Larger buffers are quantised weights and tables, which no pass changes.
_LARGEST_KEPT_BUFFER = 1 << 20


@contextmanager
def undisturbed(model: nn.Module, device: torch.device, training: bool) -> Iterator[None]:
    """No dropout, no FP8, no hook on a weight, and no gradients unless they are asked for.

    Afterwards every mode, counter, buffer, gradient and random state is as it was.
    """
    modules = list(model.modules())
    with ExitStack() as stack:
        stack.enter_context(same_random_state(device))
        stack.enter_context(torch.no_grad())
        stack.callback(_restore_modes, {module: module.training for module in modules})
        stack.enter_context(_same_tensors(model, modules))
        for hooks in (table for weight in model.parameters() for table in hooks_of_weight(weight) if table):
            stack.callback(hooks.update, dict(hooks))  # One that keeps a running mean would take in the probe's.
            hooks.clear()
        for owner, numbers in _numbers_in(model):
            stack.callback(vars(owner).update, numbers)
        turn_dropout_off(model)
        # Rows of one micro-batch share FP8 scales, which would look like a leak.
        for module in filter(_is_torchao_training_layer, modules):
            vars(module)["forward"] = partial(_without_fp8, module)
            stack.callback(vars(module).pop, "forward")
        if layers := [vars(module) for module in modules if CHECKPOINT_FUNCTION in vars(module)]:
            for layer in layers:
                stack.callback(layer.update, {CHECKPOINT_FUNCTION: layer[CHECKPOINT_FUNCTION]})
            _not_reentrant(layers)
            backbone = unwrap_model(model).base_model
            stack.enter_context(backbone.register_forward_pre_hook(partial(_not_reentrant, layers)))
        if offload := getattr(getattr(model, "optimizer", None), "parameter_offload", None):
            stack.enter_context(model.register_forward_hook(partial(forget_zero_trace, offload), always_call=True))
        model.train(training)
        yield


def turn_dropout_off(model: nn.Module) -> None:
    """Many layers keep a rate as a plain number, as routers do their jitter."""
    for owner, numbers in _numbers_in(model):
        is_dropout = "Dropout" in type(owner).__name__
        noise = [name for name in numbers if _NOISE.search(name) or (is_dropout and name == "p")]
        vars(owner).update({name: 0.0 for name in noise if 0 < numbers[name] < 1})


def _numbers_in(model: nn.Module) -> Iterator[tuple[Any, dict[str, float]]]:
    """Each module and config, with its attributes that are plain numbers."""
    modules = list(model.modules())
    configs = {id(config): config for module in modules if hasattr(config := vars(module).get("config"), "to_dict")}
    for owner in (*modules, *configs.values()):
        yield owner, {name: value for name, value in vars(owner).items() if type(value) in (int, float)}


def _restore_modes(modes: dict[Any, bool]) -> None:
    """Parents come first, and `train` is called because some layers undo there what `eval` did."""
    for module, training in modes.items():
        if module.training != training:
            module.train(training)


@contextmanager
def _same_tensors(model: nn.Module, modules: list[nn.Module]) -> Iterator[None]:
    """Training mode updates some buffers, and a tiled layer runs a backward pass that reaches its weights."""
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in modules
        for name, buffer in module.named_buffers(recurse=False)
        if type(buffer) is torch.Tensor and buffer.numel() <= _LARGEST_KEPT_BUFFER
    ]
    gradients = [(weight, weight.grad) for weight in model.parameters()]
    for weight, _ in gradients:
        weight.grad = None
    try:
        yield
    finally:
        for weight, gradient in gradients:
            weight.grad = gradient
        for module, name, buffer, content in buffers:
            buffer.data = content.to(buffer)  # FSDP casts buffers in the first forward pass.
            put_buffer(module, name, buffer)


def _not_reentrant(layers: list[dict[str, Any]], *_: Any) -> None:
    """The reentrant kind only adds gradients to the weights' own. TRL sets it anew around the reference's pass."""
    for layer in layers:
        layer[CHECKPOINT_FUNCTION] = partial(checkpoint, use_reentrant=False)


def _without_fp8(layer: Any, states: torch.Tensor) -> torch.Tensor:
    """FSDP2's float8 all-gather hands over a weight that is already in FP8."""
    weight = layer.weight.to_original_precision() if hasattr(layer.weight, "to_original_precision") else layer.weight
    return nn.functional.linear(states, weight, layer.bias)


def _is_torchao_training_layer(module: nn.Module) -> bool:
    named = any(cls.__name__ in _TORCHAO_LAYERS for cls in type(module).__mro__)
    return named and isinstance(module, nn.Linear) and "forward" not in vars(module)
