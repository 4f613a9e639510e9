"""What the probe cannot see: effects of long samples, of the optimizer, and of the whole micro-batch."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from accelerate.utils import compare_versions

from ..hooktypes import Loss, ModelSupport
from ..models.attention import WRAPPED
from ..models.parts import (
    engine_recipe,
    is_recurrent,
    is_under_zero_3,
    output_layer,
    text_config,
    unwrap_model,
    uses_flash_attention,
)
from ..planning.decision import Decision
from ..planning.on_config import (
    CANNOT_FORK,
    GATHERS_EACH_CALL,
    IN_BACKWARD,
    NEEDS_HOOKS,
    NEEDS_WHOLE_ROW,
    READS_LOGITS,
    takes_no_boundaries,
    uneven_world,
)
from ..seams import comes_from
from .model_config import BALANCE_LOSS, batch_effect_in, chunks_in, needs_rows_in

_LIBRARIES = ("torch", "transformers", "accelerate", "deepspeed", "peft", "trl")
_KERNELS = (
    *_LIBRARIES,
    "axolotl",
    "bitsandbytes",
    "fla",
    "liger_kernel",
    "llamafactory",
    "torchao",
    "transformer_engine",
)
_DATA_PARALLEL = "DataParallel splits each micro-batch by rows; launch one process per GPU"
_ATTENTION_DROPOUT = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")


def by_trainer(decision: Decision, trainer: Any, loss: Loss) -> Decision:
    if effect := _unknown(loss) or padding_effect(trainer) or probe_obstacle(trainer):
        return decision.without(effect)
    decision = decision.without(loss.caveat or updates_in_backward(trainer), "regroup")
    decision = decision.without(_counts_passes(trainer), "merge", "shard")
    if decision.degree > 1:
        decision = decision.without(_shard_obstacle(trainer, decision.degree), "shard")
    decision = decision.without(NEEDS_HOOKS if decision.compiled and loss.unit == "pair" else None, "merge")
    reads_all = loss.reads == "row" if loss.unit == "pair" else loss.reads_logits
    return replace(decision, pairs=loss.unit == "pair").without(READS_LOGITS if reads_all else None, "skip")


def output_obstacle(trainer: Any, model: Any, host: str) -> str | None:
    """Why the output layer has to make logits for every position, as far as a rule can tell."""
    layer, own = output_layer(model), unwrap_model(model)
    if layer is None:
        return "the model names no output layer"
    hooks = [hook for module in (model, own, own.get_output_embeddings()) for hook in module._forward_hooks.values()]
    if not all(comes_from(hook, (*_LIBRARIES, host)) for hook in hooks):
        return "a forward hook on the model or on its output layer may read the logits"
    if trainer.get_tp_size() > 1:
        return "tensor parallelism splits the output layer"
    sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    # Each chunk would gather the weights again, and ranks differ in their number of chunks.
    if sharded and (trainer.args.fp16 or getattr(layer.forward, "__func__", None) is not torch.nn.Linear.forward):
        return "the output layer is sharded, and is in float16, in FP8, quantised or has an adapter"
    return None


def by_model(decision: Decision, model: Any, support: ModelSupport, longest: int | None) -> Decision:
    """`longest` is the longest padded row that the run can make, if that is known."""
    if other := other_kind(model):
        return decision.without(other)
    decision = decision.without(batch_effect(model, longest))
    if decision.compiled:
        decision = decision.without(_needs_hooks(model, support), "merge")
    if support.has_state:
        decision = decision.without(CANNOT_FORK, "share").without(NEEDS_WHOLE_ROW, "shard")
    decision = decision.without(next(_needs_rows(model, support), None), "flatten")
    return decision.without(needs_rows_in(text_config(model).to_dict(), longest), "flatten")


def _needs_hooks(model: Any, support: ModelSupport) -> str | None:
    config = text_config(model)
    if support.has_state or support.media:
        return NEEDS_HOOKS
    plain = config._attn_implementation == "sdpa" and not any(getattr(config, name, 0) for name in _ATTENTION_DROPOUT)
    if plain or uses_flash_attention(config):
        return None
    return "a compiled model needs FlashAttention, or SDPA without dropout"


def batch_effect(model: Any, longest: int | None) -> str | None:
    """Why a sample's loss depends on the other samples of its micro-batch, or on their padding."""
    if any(isinstance(layer, torch.nn.BatchNorm1d | torch.nn.SyncBatchNorm) for layer in _layers(model)):
        return "batch normalisation mixes the samples of a micro-batch"
    return batch_effect_in(text_config(model).to_dict(), longest)


def padding_effect(trainer: Any) -> str | None:
    if getattr(trainer, "neftune_noise_alpha", None):
        return "NEFTune scales its noise by the padded length"
    return BALANCE_LOSS if getattr(trainer, "aux_loss_enabled", False) else None


def probe_obstacle(trainer: Any) -> str | None:
    if trainer.args.n_gpu > 1:
        return _DATA_PARALLEL
    if getattr(engine_recipe(trainer.accelerator), "use_autocast_during_eval", False):
        return "Transformer Engine keeps FP8 on in evaluation, so a probe would change its scales"
    return None


def unprobed_backward(model: Any) -> str | None:
    """For a run whose probe has no backward pass: why the gradient may follow the layout although the loss does not."""
    files = {inspect.getmodule(cls) for cls in set(map(type, model.modules())) if not comes_from(cls, _KERNELS)}
    for name, value in (item for file in files if file for item in vars(file).items()):
        if isinstance(value, type) and issubclass(value, torch.autograd.Function) and not comes_from(value, _KERNELS):
            return f"the model's code has a backward pass of its own in {name}, which the probe cannot run here"
    return None


def isolation_obstacle(trainer: Any, model: Any, support: ModelSupport) -> str | None:
    """Why the samples of one row cannot be kept apart. Unlike exactness, this allows any loss."""
    if trainer.args.n_gpu > 1:
        return _DATA_PARALLEL
    if getattr(trainer, "ref_model", None) is not None:
        return "the loss uses a reference model, which gets no boundaries"
    if other := other_kind(model):
        return other
    return next(_needs_rows(model, support), None) or chunks_in(text_config(model).to_dict())


def _unknown(loss: Loss) -> str | None:
    return None if loss.unit else loss.caveat or "the loss is not known"


def _shard_obstacle(trainer: Any, degree: int) -> str | None:
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if getattr(parallelism, "non_data_parallel_size", 1) > 1 or trainer.get_tp_size() > 1:
        return "the ranks already split the model or the sequence in another way"
    if not find_spec("deepspeed"):
        return "the exchange between ranks is DeepSpeed's, which is not installed"
    return uneven_world(trainer.args.world_size, degree)


def _counts_passes(trainer: Any) -> str | None:
    if not trainer.is_deepspeed_enabled:
        return None
    plugin = trainer.accelerator.state.deepspeed_plugin
    offloads = plugin.get_value("zero_optimization.offload_optimizer.device", "none") != "none"
    offloads |= bool(plugin.get_value("zero_optimization.cpu_offload"))
    if trainer.args.gradient_accumulation_steps == 1 and offloads and not plugin.is_zero3():
        return "without gradient accumulation, ZeRO-2's offloading expects one pass in a step"
    if compare_versions("accelerate", "<", "1.8.0"):
        return "before accelerate 1.8, DeepSpeed finds a step's end by counting its passes"
    return None


def updates_in_backward(trainer: Any) -> str | None:
    """LOMO, and the layer-wise forms of GaLore and APOLLO, which leave a dummy in the optimizer's place."""
    optimizer = type(getattr(trainer.optimizer, "optimizer", trainer.optimizer)).__name__
    named = str(getattr(trainer.args.optim, "value", trainer.args.optim))  # An evaluation may come before it exists.
    if optimizer.endswith(("Lomo", "DummyOptimizer")) or named.endswith(("lomo", "layerwise")):
        return IN_BACKWARD
    return None


def other_kind(model: Any) -> str | None:
    if unwrap_model(model) is None:
        return "the model is not a transformers model"
    if any(adapter.is_prompt_learning for adapter in _adapters(model)):
        return "the adapter adds its own tokens row by row"
    return "the model has an encoder and a decoder" if unwrap_model(model).config.is_encoder_decoder else None


def _adapters(model: Any) -> list[Any]:
    """PEFT keeps the configs of prompt learning under the second name."""
    held = (vars(module).get(name) or {} for module in model.modules() for name in ("peft_config", "_peft_config"))
    return [adapter for configs in held for adapter in configs.values()]


def _layers(model: Any) -> list[Any]:
    return list(unwrap_model(model).get_decoder().modules())


def _needs_rows(model: Any, support: ModelSupport) -> Iterator[str]:
    config = text_config(model)
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    if others := sorted(set(kinds) - support.layer_types):
        yield f"{' and '.join(others)} layers do not restart at a sample's boundary"
    if not support.has_state and is_recurrent(model):
        yield "convolutional or recurrent layers carry state from one sample into the next"
    if support.mixers and is_under_zero_3(model):
        yield GATHERS_EACH_CALL
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in _adapters(model)):
        yield "the adapter works row by row"
    if not support.attends:
        return
    if config._attn_implementation not in WRAPPED and not uses_flash_attention(config):
        yield takes_no_boundaries(config._attn_implementation)
    if not uses_interface(model):
        yield "the model does not use transformers' attention interface"
    if not _takes_positions(unwrap_model(model).base_model):
        yield "the model takes no position_ids"


def uses_interface(model: Any) -> bool:
    if getattr(unwrap_model(model), "_supports_attention_backend", False):
        return True
    modules = {inspect.getmodule(cls) for cls in set(map(type, _layers(model)))}
    return any(hasattr(module, "ALL_ATTENTION_FUNCTIONS") for module in modules)


def _takes_positions(backbone: Any) -> bool:
    return "position_ids" in inspect.signature(type(backbone).forward).parameters
