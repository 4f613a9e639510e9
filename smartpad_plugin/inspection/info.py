"""Reads a `RunInfo` from a live trainer and its models."""

import inspect
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from accelerate.utils import compare_versions
from torch import nn
from transformers.loss import loss_utils

from ..config.facts import RunFacts
from ..config.trainer import ModelInfo, TrainerInfo
from ..hooktypes import Loss, ModelSupport
from ..models import parts
from ..models.hooks import Hook
from ..models.saving.layers import Layers
from ..origins import is_unrecognised, overrides
from ..planning.info import RunInfo
from ..planning.rounding import Rounding, round_up
from ..private.of_models import LOSS_FUNCTION, attention_of, declares_attention_interface
from ..private.of_trainers import COUNT_LABELS
from ..protocols import Trainer
from ..run import Run
from .adapters import adapter_configs, unread_adapter


def inspect_run(
    trainer: Trainer, run: Run, facts: RunFacts, rounding: Rounding, hooks: Sequence[Hook], training: bool
) -> RunInfo:
    """`facts` have been confirmed on this trainer, and `hooks` are the user's on its models."""
    unprobed_backward = training and not allows_trial_backward(trainer, facts)
    models = parts.models_of(trainer, trainer.model)
    return RunInfo(
        run.settings,
        facts,
        loss=run.manager.hook.smartpad_describe_loss(trainer=trainer),
        models=tuple(_model_info(model, support_of(run, model), unprobed_backward) for model in models),
        trainer=TrainerInfo() if facts.stage == "ppo" else _trainer_info(trainer, hooks),  # PPO's is no Trainer.
        longest=_longest_row(trainer, facts, rounding),
        kernel_multiple=rounding.kernel_multiple,
    )


def support_of(run: Run, model: nn.Module) -> ModelSupport:
    own = parts.find_model(model)
    return ModelSupport() if own is None else run.manager.hook.smartpad_model_support(model=own)


def allows_trial_backward(trainer: Trainer, facts: RunFacts) -> bool:
    """DeepSpeed and FSDP keep account of every backward pass, and some optimizers step within it."""
    engine = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or parts.is_sharded(trainer.model)
    return not (engine or facts.uses_transformer_engine or updates_in_backward(trainer))


def _longest_row(trainer: Trainer, facts: RunFacts, rounding: Rounding) -> int | None:
    """The `max_length` of `attach` cuts nothing."""
    limit = getattr(trainer.args, "max_length", None) if facts.host == "trainer" else facts.max_length
    if not limit or (facts.model.learned_positions or limit) < limit:
        return facts.model.learned_positions
    return max(rounding.length(limit), round_up(limit, facts.host_multiple))


def _trainer_info(trainer: Trainer, hooks: Sequence[Hook]) -> TrainerInfo:
    args, accelerator = trainer.args, trainer.accelerator
    callbacks = [callback for callback in trainer.callback_handler.callbacks if overrides(callback, "on_substep_end")]
    observers = [f"`{type(callback).__name__}.on_substep_end`" for callback in callbacks]
    observers += ["a replaced `accelerator.backward`"] * overrides(accelerator, "backward")
    unknown = [hook for hook in hooks if not hook.only_watches]
    observers += [f"the hook `{hook.name}` on a weight" for hook in unknown if hook.place == "weight"]
    return TrainerInfo(
        world_size=args.world_size,
        neftune=bool(getattr(trainer, "neftune_noise_alpha", None)),
        router_loss=bool(getattr(trainer, "aux_loss_enabled", False)),
        data_parallel=args.n_gpu > 1,
        tensor_parallel=trainer.get_tp_size() > 1,
        other_parallelism=getattr(getattr(accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1,
        has_deepspeed=find_spec("deepspeed") is not None,
        needs_reentry=trainer.is_deepspeed_enabled
        or (trainer.is_fsdp_enabled and not getattr(accelerator, "is_fsdp2", False)),
        engine=trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled,
        zero_2_offloads_at_once=args.gradient_accumulation_steps == 1 and _zero_2_offloads(trainer),
        deepspeed_counts_passes=trainer.is_deepspeed_enabled and compare_versions("accelerate", "<", "1.8.0"),
        offloads=offloads(trainer),
        spread=trainer.is_model_parallel,
        fp8_in_evaluation=getattr(parts.engine_recipe(accelerator), "use_autocast_during_eval", False),
        updates_in_backward=updates_in_backward(trainer),
        unknown_hook=next((hook.name for hook in unknown if hook.place != "weight"), None),
        logit_hook=next((hook.name for hook in hooks if hook.place == "logits"), None),
        sees_micro_batches=next(iter(observers), None),
        counts_labels=f"the trainer's own `{COUNT_LABELS}`" if overrides(trainer, COUNT_LABELS) else None,
    )


def _model_info(model: nn.Module, support: ModelSupport, unprobed_backward: bool) -> ModelInfo:
    if (own := parts.find_model(model)) is None:
        return ModelInfo(kind="not transformers")
    adapters = adapter_configs(model)
    if any(adapter.is_prompt_learning for adapter in adapters):
        return ModelInfo(kind="prompt learning")
    if own.config.is_encoder_decoder:
        return ModelInfo(kind="encoder-decoder")
    config, layer, classes = (
        parts.text_config(model),
        parts.output_layer(model),
        set(map(type, own.get_decoder().modules())),
    )
    linear = getattr(getattr(layer, "forward", None), "__func__", None) is nn.Linear.forward
    head: Any = "unrecognised" if layer and overrides(layer, "forward") else "linear" if linear else "other"
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)  # Some are not stored.
    copied = {name: value for name, value in vars(own).items() if name == "router_aux_loss_coef"}
    layers = Layers(model)
    return ModelInfo(
        config={**config.to_dict(), "layer_types": kinds, **copied},
        support=support,
        kind="pooling" if parts.pools(model) else "decoder",
        attention=str(attention_of(config)),
        output_layer="none" if layer is None else head,
        attention_interface=declares_attention_interface(own)
        or any(hasattr(inspect.getmodule(cls), "ALL_ATTENTION_FUNCTIONS") for cls in classes),
        takes_positions="position_ids" in inspect.signature(type(own.base_model).forward).parameters,
        sharded=parts.is_sharded(model),
        recurrent=parts.is_recurrent(model),
        batch_norm=any(issubclass(cls, nn.BatchNorm1d | nn.SyncBatchNorm) for cls in classes),
        row_adapter=any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters),
        unread_adapter=unread_adapter(model),
        zero_3=any(hasattr(weight, "ds_id") for weight in model.parameters()),
        towers=bool(support.media),
        checkpointing=layers.kind,
        known_mlps=layers.has_known_mlps,
        can_checkpoint=own.supports_gradient_checkpointing,
        unrecognised_code=None if support.known_forward else _unrecognised_code(model),
        own_backward=_own_backward(model) if unprobed_backward else None,
    )


def identity_of(trainer: Trainer, info: RunInfo) -> str:
    """What the probe's findings depend on, besides the rules."""
    models = zip(parts.models_of(trainer, trainer.model), info.models, strict=True)
    described = [_model_identity(model, known.support) for model, known in models]
    return repr([info.loss, counts_labels(trainer, info.loss), described])


def counts_labels(trainer: Trainer, loss: Loss) -> bool:
    """Whether the trainer hands its loss a count of the step's labels."""
    return loss.unit != "pair" and bool(trainer.model_accepts_loss_kwargs or trainer.compute_loss_func)


def _model_identity(model: nn.Module, support: ModelSupport) -> list[Any]:
    """Of the config only the flags: a callback may change a number often."""
    if parts.find_model(model) is None:
        return []
    config, adapters = (
        parts.text_config(model),
        [vars(wrapper).get("active_adapter") for wrapper in parts.wrappers_of(model)],
    )
    flags = {name: value for name, value in vars(config).items() if type(value) is bool and name != "use_cache"}
    layer = id(parts.output_layer(model)), support.logit_scale, support.logit_cap
    return [id(model), adapters, flags, attention_of(config), layer]


def updates_in_backward(trainer: Trainer) -> bool:
    """LOMO, and the layer-wise forms of GaLore and APOLLO, which leave a dummy in the optimizer's place."""
    optimizer = type(getattr(trainer.optimizer, "optimizer", trainer.optimizer)).__name__
    named = str(getattr(trainer.args.optim, "value", trainer.args.optim))  # An evaluation may come before it exists.
    return optimizer.endswith(("Lomo", "DummyOptimizer")) or named.endswith(("lomo", "layerwise"))


def offloads(trainer: Trainer) -> bool:
    return any(getattr(trainer.args, name, False) for name in ("activation_offloading", "layer_offloading"))


def _zero_2_offloads(trainer: Trainer) -> bool:
    if not trainer.is_deepspeed_enabled or (zero := trainer.accelerator.state.deepspeed_plugin).zero_stage == 3:
        return False
    offloads = zero.get_value("zero_optimization.offload_optimizer.device", "none") != "none"
    return bool(offloads or zero.get_value("zero_optimization.cpu_offload"))


def _unrecognised_code(model: nn.Module) -> str | None:
    """Of all that lies between the trainer and the layers. The layers themselves are left to the probe."""
    own = parts.unwrap_model(model)
    for module in (*parts.wrappers_of(model), own, own.base_model):
        for name in (name for name in ("forward", "__call__") if overrides(module, name)):
            return f"`{type(module).__name__}.{name}`"
    listed = loss_utils.LOSS_MAPPING.get(getattr(own, "loss_type", None) or "ForCausalLM")
    functions = vars(own).get(LOSS_FUNCTION, listed), loss_utils.fixed_cross_entropy
    changed = overrides(own, "loss_function") or any(map(is_unrecognised, functions))
    return f"`{type(own).__name__}.loss_function`" if changed else None


def _own_backward(model: nn.Module) -> str | None:
    files = {inspect.getmodule(cls) for cls in set(map(type, model.modules())) if is_unrecognised(cls)}
    for name, value in (item for file in files if file for item in vars(file).items()):
        if isinstance(value, type) and issubclass(value, torch.autograd.Function) and is_unrecognised(value):
            return name
    return None
