"""Makes `fp8: true` take effect. The host sets it after transformers 5 has chosen the precision, and for two stages."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

from smartpad_plugin.errors import ConfigError
from smartpad_plugin.inspection.precision import engine_faults
from smartpad_plugin.models.parts import has_experts, unwrap_model
from smartpad_plugin.run import Run

_MULTIPLE = 16
_INSTALL = {"torchao": "`pip install 'torchao<0.17'`", "te": "`pip install 'transformer-engine[pytorch]'`"}
# Padding cannot align one expert's tokens, and routers and adapters are too small to gain.
_LEFT_OUT = ("expert", "router", "lora_")


def with_fp8(run: Run, trainer: Any, original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
    """Stands around the method that gives the Accelerator its arguments."""
    given = original(*args, **kwargs)
    if given.get("mixed_precision") == "fp8" or run.facts.fp8 is None:  # The launcher has seen to it.
        return given
    from llamafactory.train.fp8_utils import create_fp8_kwargs

    backend, chosen = run.facts.fp8.backend, copy.copy(trainer.args)
    chosen.fp8, chosen.fp8_backend = True, backend
    obstacle = next(_obstacles(trainer, backend, given.get("fsdp_plugin")), None)
    if obstacle or not (recipes := create_fp8_kwargs(chosen)):
        _give_up(run, obstacle or f"the library for `fp8_backend: {backend}` is missing. Run {_INSTALL[backend]}")
        return given
    if backend == "torchao":
        recipes[0].module_filter_func = _converting(trainer.model)
        if (reference := vars(trainer).get("ref_model")) is not None:  # Otherwise the rewards would not start at 0.
            from torchao.float8 import convert_to_float8_training

            convert_to_float8_training(reference, module_filter_fn=_converting(reference), config=recipes[0].config)
    run.log.fixed("`fp8: true` converts no layer in this LLaMA-Factory. smartpad has fixed that.")
    return {**given, "mixed_precision": "fp8", "kwargs_handlers": [*given.get("kwargs_handlers", ()), *recipes]}


def _give_up(run: Run, problem: str) -> None:
    message = f"FP8 was asked for but is not in effect: {problem}."
    if run.settings.strict:
        raise ConfigError(f"{message} (`smartpad.strict` makes this an error.)")
    run.fp8_warning = message


def _obstacles(trainer: Any, backend: str, fsdp: Any) -> Iterator[str]:
    from accelerate.utils import check_cuda_fp8_capability

    args, model = trainer.args, unwrap_model(trainer.model)
    if backend not in _INSTALL:
        yield f"the host has no recipe for {backend}. Set `fp8_backend` to torchao or te"
    # A CPU computes the same products, slowly, which lets a config be tried there.
    if not (check_cuda_fp8_capability() if args.device.type == "cuda" else args.device.type == "cpu"):
        yield "this device has no FP8. Use an Ada, Hopper or later GPU, or remove `fp8`"
    if args.fp16:
        yield "FP8 layers need bfloat16 around them. Set `bf16` in place of `fp16`"
    if backend == "torchao" and getattr(fsdp, "cpu_ram_efficient_loading", False):
        yield "accelerate refuses TorchAO under FSDP's `cpu_ram_efficient_loading`. Turn that off"
    if backend == "te":
        plain = model.config.get_text_config() is model.config and not has_experts(model)
        if not plain or not all(weight.requires_grad for weight in trainer.model.parameters()):
            yield "Transformer Engine would convert frozen layers, experts or towers too. Set `fp8_backend: torchao`"
        if fsdp is not None and fsdp.fsdp_version == 1:
            yield "accelerate cannot set Transformer Engine up under FSDP1. Use FSDP2, or `fp8_backend: torchao`"
        yield from (f"{fault}, by `fp8_backend: torchao`" for fault in engine_faults(trainer))


def _converting(model: nn.Module) -> Callable[[Any, str], bool]:
    """Chooses the linear layers that get the aligned tokens of a pass.

    The host's own choice goes by the shapes of weights, which ZeRO-3 hides, and takes in towers and experts.
    """
    layers = {
        layer
        for name, layer in unwrap_model(model).get_decoder().named_modules()
        if type(layer) is nn.Linear and not (layer.in_features % _MULTIPLE or layer.out_features % _MULTIPLE)
        if not any(word in name for word in _LEFT_OUT) and "gate" not in name.split(".")
    }
    return partial(_is_among, set(map(id, layers - {unwrap_model(model).get_output_embeddings()})))


def _is_among(chosen: set[int], layer: nn.Module, name: str) -> bool:
    return id(layer) in chosen
