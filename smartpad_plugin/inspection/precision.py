"""Finds the FP8 that is really in use: in the accelerator, and in the model's own layers."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..config.facts import Fp8
from ..models.parts import engine_recipe, find_model
from ..planning.rules.fp8 import tokens_multiple
from ..private.of_torch import own_weight
from ..protocols import Trainer

_TORCHAO_RECIPES = {
    "MXLinear": "mxfp8",
    "MXFP8Linear": "mxfp8",
    "MXFP8TrainingWeightWrapperTensor": "mxfp8",
    "Float8TrainingWeightWrapperTensor": "rowwise",
    "Float8BlockwiseLinear": "blockwise",
    "NVFP4Linear": "nvfp4",
}


def fp8_in_use(trainer: Trainer) -> Fp8 | None:
    """The strictest of what the accelerator will do and what the model already holds."""
    found = [_accelerator_fp8(trainer.accelerator), *(fp8 for _, fp8 in fp8_layers(trainer.model))]
    return max(filter(None, found), key=tokens_multiple, default=None)


def fp8_layers(model: nn.Module) -> Iterator[tuple[str, Fp8]]:
    return ((name, fp8) for name, module in model.named_modules() if (fp8 := layer_fp8(module)))


def layer_fp8(module: nn.Module) -> Fp8 | None:
    weight = own_weight(module)
    for cls in (*type(module).__mro__, type(weight)):
        if cls.__name__ == "Float8Linear" and hasattr(module, "config"):
            return _float8_recipe(module.config)
        if cls.__name__ in _TORCHAO_RECIPES:
            return Fp8("torchao", _TORCHAO_RECIPES[cls.__name__])
        if cls.__module__.startswith("transformer_engine.") and cls.__name__.endswith(("Linear", "MLP")):
            return Fp8("te", "delayed")  # Its recipe belongs to the autocast, which the accelerator knows.
    return None


def engine_faults(trainer: Trainer) -> Iterator[str]:
    """What goes wrong when accelerate puts this model into Transformer Engine, each with its remedy."""
    model = find_model(trainer.model) or trainer.model
    if getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        yield (
            "accelerate's conversion for Transformer Engine unties the output layer from the embedding, and leaves it "
            "out of the optimizer. Use TorchAO"
        )
    if getattr(model, "is_gradient_checkpointing", False) or trainer.args.gradient_checkpointing:
        yield (
            "gradient checkpointing recomputes Transformer Engine's layers outside FP8. Turn checkpointing off, or use "
            "TorchAO"
        )


def fp8_warnings(trainer: Trainer, wanted: Fp8 | None, compiled: bool) -> Iterator[str]:
    """Call this once accelerate has prepared the model, which is when it converts the layers."""
    if wanted is None or wanted.backend == "msamp":
        return
    model = find_model(trainer.model) or trainer.model
    names = [name for name, _ in fp8_layers(model)]
    if names and wanted.backend == "te":
        yield from (f"{fault}." for fault in engine_faults(trainer))
    elif names and trainer.is_in_train and not compiled:
        yield "TorchAO's FP8 layers are slower than bf16 unless the model is compiled. Set `torch_compile: true`."
    if not names and not getattr(trainer.accelerator, "fp8_enabled", False):
        yield (
            "FP8 was asked for but is not in effect: the accelerator's precision is "
            f"{trainer.accelerator.mixed_precision!r} and the model has no FP8 layer. Batches are aligned for FP8 all "
            "the same. To get FP8, start the run by `accelerate launch --mixed_precision fp8`, with `bf16` unset."
        )
    elif not names and trainer.is_in_train:
        yield "FP8 was asked for but is not in effect: none of the model's layers was converted."
    elif isinstance(model, PreTrainedModel) and tokens_multiple(wanted) > 1:
        aligned = {*model.get_decoder().modules(), model.get_output_embeddings()}
        if others := [name for name in names if "experts" in name or model.get_submodule(name) not in aligned]:
            yield (
                f"{len(others)} FP8 layers, such as {others[0]}, get image patches, audio frames or one expert's "
                "tokens. Padding cannot align those: keep these layers out of FP8, or set `pad_inner_dim`."
            )


def _accelerator_fp8(accelerator: Any) -> Fp8 | None:
    if not getattr(accelerator, "fp8_enabled", accelerator.mixed_precision == "fp8"):
        return None
    backend = getattr(accelerator.fp8_backend, "value", accelerator.fp8_backend)
    if backend == "TE":
        handler = engine_recipe(accelerator)
        return Fp8("te", "mxfp8" if getattr(handler, "use_mxfp8_block_scaling", False) else "delayed")
    if backend == "MSAMP":
        return Fp8("msamp", "delayed")
    return _float8_recipe(getattr(accelerator.ao_recipe_handler, "config", None))


def _float8_recipe(config: Any) -> Fp8:
    if config is None:
        return Fp8("torchao", "tensorwise")
    if config.cast_config_input_for_grad_weight.scaling_type.value == "disabled":
        return Fp8("torchao", "rowwise_with_gw_hp")
    rowwise = config.cast_config_input.scaling_granularity.value == "axiswise"
    return Fp8("torchao", "rowwise" if rowwise else "tensorwise", config.pad_inner_dim)
