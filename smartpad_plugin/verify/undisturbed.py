"""Lets the probe run a model without leaving a trace."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

_TORCHAO_LAYERS = ("Float8Linear", "MXLinear", "MXFP8Linear", "Float8BlockwiseLinear", "NVFP4Linear")


@contextmanager
def undisturbed(model: Any, device: torch.device) -> Iterator[None]:
    """Evaluation mode, no gradients and no FP8. Afterwards every mode and random state is as it was.

    Transformer Engine needs no step here: accelerate runs it without FP8 in evaluation mode.
    """
    modes = [(module, module.training) for module in model.modules()]
    states = random.getstate(), np.random.get_state()
    devices = [] if device.type in ("cpu", "mps") else [device]
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"))
        stack.enter_context(torch.no_grad())
        for module, _ in modes:
            # Rows of one micro-batch share FP8 scales, which would look like a leak.
            if isinstance(module, torch.nn.Linear) and _is_torchao_training_layer(module):
                vars(module)["forward"] = partial(torch.nn.Linear.forward, module)
                stack.callback(vars(module).pop, "forward")
        if offload := getattr(getattr(model, "optimizer", None), "parameter_offload", None):
            stack.enter_context(model.register_forward_hook(partial(_forget_trace, offload)))
        model.eval()
        try:
            yield
        finally:
            # Parents come first, and `train` is called because some layers undo there what `eval` did.
            for module, training in modes:
                if module.training != training:
                    module.train(training)
            random.setstate(states[0])
            np.random.set_state(states[1])


def _forget_trace(offload: Any, *_: Any) -> None:
    """ZeRO-3 decides from its first trace, for good, which weights to keep for a backward pass. The probe has none."""
    coordinator = offload.get_param_coordinator()
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()


def _is_torchao_training_layer(module: Any) -> bool:
    return "forward" not in vars(module) and any(cls.__name__ in _TORCHAO_LAYERS for cls in type(module).__mro__)
