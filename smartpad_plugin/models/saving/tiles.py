"""Runs an MLP on one tile of the tokens at a time, so that no tensor of its width is as long as the pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.checkpoint import checkpoint

from ...families.decoders import KNOWN_MLPS
from ...origins import is_unrecognised
from ...patching import Method, innermost, wrap_method
from ...planning.rounding import round_up
from ...step.costs import TILES
from ..float32_sums import summing_gradients

# Tiles spare at most so many tensors of the MLP's width: alone, with LoRA, with dropout, and with DoRA.
_PLAIN, _WITH_LORA, _WITH_DROPOUT, _WITH_DORA = 5.3, 6.5, 8.6, 13.1


def known_mlp(layer: nn.Module) -> nn.Module | None:
    """The layer's dense MLP, if it and its parts are code that smartpad has read."""
    for mlp in layer.children():
        cls = type(mlp)
        is_stock = cls.forward.__module__ == cls.__module__ and cls.__module__.startswith("transformers.models.")
        if cls.__name__ in KNOWN_MLPS and is_stock and not (is_unrecognised(cls.forward) or _is_patched(mlp)):
            return mlp if all(map(_may_run_again, mlp.modules())) else None
    return None


def _may_run_again(part: nn.Module) -> bool:
    """Adapters other than LoRA, and parametrisations, may change a weight or draw a number in each call."""
    is_other_adapter = hasattr(part, "base_layer") and not hasattr(part, "lora_A")
    is_read = not (is_unrecognised(type(part)) or is_unrecognised(part.forward))
    return is_read and not (is_other_adapter or is_parametrized(part))


def _is_patched(mlp: nn.Module) -> bool:
    """As by Liger, or by Axolotl's kernels for LoRA."""
    return innermost(vars(mlp).get("forward")) is not None


def spared_bytes(mlp: nn.Module, states: Tensor, itemsize: int) -> int:
    """At most."""
    parts = list(mlp.modules())
    adapters = [part for part in parts if hasattr(part, "base_layer")]
    if any(getattr(part, "lora_variant", None) for part in adapters):
        tensors = _WITH_DORA
    elif any(isinstance(part, nn.Dropout) and part.p for part in parts):
        tensors = _WITH_DROPOUT
    else:
        tensors = _WITH_LORA if adapters else _PLAIN
    width = max(getattr(part, "in_features", 0) for part in parts) or 8 * states.shape[-1]
    return int(tensors * states.shape[:-1].numel() * width * itemsize)


def with_tiles(mlp: nn.Module, multiple: int, layer: Method, *args: Any, **kwargs: Any) -> Any:
    """Call `layer`, which has this MLP. Each tile's length is a multiple of `multiple` if the whole one is."""
    with wrap_method(mlp, "forward", partial(_in_tiles, mlp, multiple)):
        return layer(*args, **kwargs)


def _in_tiles(mlp: nn.Module, multiple: int, forward: Method, states: Tensor) -> Tensor:
    """Each tile is a checkpoint, which replays dropout and autocast."""
    tokens, run = states.reshape(1, -1, states.shape[-1]), summing_gradients(mlp, forward)
    tiles = tokens.split(round_up(-(-tokens.shape[1] // TILES), multiple), dim=1)
    outputs = [checkpoint(run, tile, use_reentrant=False) if torch.is_grad_enabled() else run(tile) for tile in tiles]
    return torch.cat(outputs, dim=1).view(*states.shape[:-1], -1)
