"""Reads LLaMA-Factory's keys. Imports nothing from the host."""

from collections.abc import Mapping
from dataclasses import replace
from math import lcm
from pathlib import Path
from typing import Any

from smartpad_plugin.config.facts import Fp8, HostLayout, RunFacts, Sharding, grouping_key
from smartpad_plugin.config.hub import Hub
from smartpad_plugin.config.launch import RAY_WARNING, Environment, accelerate_recipe, named_backend
from smartpad_plugin.config.mistakes import unknown_value
from smartpad_plugin.config.model import ModelShape, read_shape
from smartpad_plugin.config.trainer import Checkpointing, Expected, ModelInfo, TrainerInfo
from smartpad_plugin.config.values import Keys
from smartpad_plugin.hooktypes import Loss
from smartpad_plugin.inspection.loss import pair_loss

from .tuning import attention, read_tuning, uses_flash

HOST = "llamafactory"
GENERATES = "PPO builds its batches from what the model generates"
ASFT = Loss(None, "`use_asft_loss` adds a loss over each micro-batch", known_within=True)
DEFAULT_MICRO_BATCH = 8

_DEFAULT_CUTOFF = 2048
_STAGES = ("pt", "sft", "rm", "ppo", "dpo", "kto")
_V1 = "LLaMA-Factory's v1 engine (USE_V1)"
_OTHER_HUBS = ("USE_MODELSCOPE_HUB", "USE_OPENMIND_HUB")


def read_facts(config: Mapping[str, Any], environment: Environment) -> RunFacts:
    keys = Keys(config)
    fp8, sharding = _fp8(keys, environment), _sharding(keys)
    other_hub = any(_is_on(environment, name) for name in _OTHER_HUBS)
    stage = (keys.text("stage") or "sft").lower()
    hub = Hub(keys.text("model_revision"), keys.text("cache_dir"), not other_hub, keys.text("hf_hub_token"))
    model = read_shape(keys.text("model_name_or_path"), hub)
    resizes = keys.flag("resize_vocab") or keys.given("add_tokens") or keys.given("add_special_tokens")
    return RunFacts(
        host=HOST,
        stage=stage,
        fp8=fp8,
        sharding=sharding,
        training=keys.flag("do_train"),
        micro_batch=keys.count("per_device_train_batch_size") or DEFAULT_MICRO_BATCH,
        accumulation=keys.count("gradient_accumulation_steps") or 1,
        host_multiple=1 if stage in ("pt", "ppo") else 8,
        max_length=keys.count("cutoff_len") or _DEFAULT_CUTOFF,
        host_layout=_host_layout(keys, stage),
        packs_attend=keys.flag("packing") and not keys.flag("neat_packing"),
        isolation_hint=isolation_hint(keys, stage),
        own_order=grouping_key(keys.text("train_sampling_strategy"), keys.flag("group_by_length")),
        fixed_order=keys.first_set("streaming", "disable_shuffling"),
        batch_effect=keys.first_positive("neftune_noise_alpha"),
        tokenizer=keys.text("model_name_or_path"),
        fixed_buffers=keys.first_set("use_kt"),
        compiled=keys.flag("torch_compile"),
        scores_by_position=True,
        wants_predictions=keys.first_set("predict_with_generate", "compute_accuracy", "do_predict") is not None,
        unsupported=_unsupported(keys, environment),
        expected=_expected(keys, stage, model),
        gets_media=True,
        tuning=read_tuning(keys, stage, model),
        warnings=(
            *unknown_value("stage", keys.text("stage"), _STAGES),
            *[RAY_WARNING] * _is_on(environment, "USE_RAY"),
        ),
        model=replace(model, vocabulary=None) if resizes else model,
        hub=hub,
    )


def holds_data(tokenized_path: str | None) -> bool:
    """If it does the host loads the data from there, and otherwise saves it there."""
    return bool(tokenized_path and Path(tokenized_path).is_dir() and any(Path(tokenized_path).iterdir()))


def _host_layout(keys: Keys, stage: str) -> HostLayout | None:
    by_default = HostLayout.PACKING if keys.flag("packing", default=stage == "pt") else None
    return next((HostLayout.of(key) for key in ("shift_attn", "neat_packing", "packing") if keys.flag(key)), by_default)


def isolation_hint(keys: Keys, stage: str) -> str | None:
    """FlashAttention finds the samples of a single row by their positions."""
    if _host_layout(keys, stage) != HostLayout.PACKING or stage not in ("pt", "sft"):
        return None
    by_flash = uses_flash(keys) and keys.count("per_device_train_batch_size") == 1
    return "`packing: false`" if stage == "pt" else None if by_flash else "`neat_packing: true`"


def _is_on(environment: Environment, name: str) -> bool:
    return environment.get(name, "").lower() in ("true", "y", "1")


def other_engine(config: Mapping[str, Any]) -> str | None:
    """For `smartpad plan`, which may lack the variable that chooses it. These engines have keys of their own."""
    if "model" in config and any(key in config for key in ("train_dataset", "peft_config", "model_class")):
        return _V1
    megatron = {"model_name_or_path", "tensor_model_parallel_size"} <= set(config)
    return "LLaMA-Factory's Megatron path" if megatron else None


def _expected(keys: Keys, stage: str, shape: ModelShape) -> Expected:
    layerwise = keys.flag("galore_layerwise") or keys.flag("apollo_layerwise")
    unsloth = "Unsloth (`use_unsloth`)" if keys.flag("use_unsloth") else None
    model = ModelInfo(attention=attention(keys, shape), checkpointing=_checkpointing(keys), unrecognised_code=unsloth)
    trainer = TrainerInfo(
        router_loss=keys.first_positive("moe_aux_loss_coef") is not None,
        updates_in_backward=layerwise or (keys.text("optim") or "").endswith(("lomo", "wise")),
    )
    return Expected(_loss(keys, stage), model, trainer, keys.flag("trust_remote_code"))


def _checkpointing(keys: Keys) -> Checkpointing:
    if keys.flag("disable_gradient_checkpointing") and not keys.flag("gradient_checkpointing"):
        return "off"
    return "other" if keys.flag("use_unsloth_gc") else "reentrant" if keys.flag("use_reentrant_gc", True) else "plain"


def _loss(keys: Keys, stage: str) -> Loss | None:
    if stage == "ppo":
        return Loss(None, GENERATES)
    if keys.flag("use_asft_loss"):
        return ASFT
    if keys.given("mixture_of_depths"):
        return Loss(None, "`mixture_of_depths` chooses tokens within each row")
    kind = "bco" if keys.first_positive("pref_bco_weight") else keys.text("pref_loss") or "sigmoid"
    return pair_loss(kind) if stage == "dpo" else None


def _unsupported(keys: Keys, environment: Environment) -> str | None:
    modes = {
        _V1: _is_on(environment, "USE_V1"),
        "LLaMA-Factory's Megatron path (USE_MCA)": _is_on(environment, "USE_MCA"),
        "LLaMA-Factory's Megatron Bridge path (USE_MEGATRON_BRIDGE)": _is_on(environment, "USE_MEGATRON_BRIDGE"),
        "`use_hyper_parallel`": keys.flag("use_hyper_parallel"),
    }
    return next((name for name, chosen in modes.items() if chosen), None)


def _fp8(keys: Keys, environment: Environment) -> Fp8 | None:
    backend = keys.choice("fp8_backend", ("auto", "torchao", "te", "msamp"))
    if not keys.flag("fp8"):
        return None
    # The host takes `auto` for TorchAO, but leaves the choice to accelerate if the launcher has named a backend.
    if backend == "auto":
        backend = named_backend(environment) or "torchao"
    return Fp8("torchao", "rowwise") if backend == "torchao" else accelerate_recipe(backend, environment)


def _sharding(keys: Keys) -> Sharding:
    """For the stock host. Only the running one can tell whether it is a fork that shards by itself."""
    mode = keys.choice("sequence_parallel_mode", ("ulysses", "deepspeed-alst", "zigzag-ring", "llama3"))
    size = keys.count("sequence_parallel_size") or 1
    degree = keys.count("alst_ulysses_degree") or 1
    if size * degree == 1:
        return Sharding()
    if mode in ("zigzag-ring", "llama3"):
        return Sharding(ring=size, balanced_ring=mode == "zigzag-ring", engine="none")
    return Sharding(ulysses=lcm(size, degree), engine="none")
