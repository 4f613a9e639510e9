"""Reads Axolotl's keys. Imports nothing from the host."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import gcd
from typing import Any

from smartpad_plugin.config.facts import Fp8, HostLayout, RunFacts, Sharding, Tiling
from smartpad_plugin.config.hub import Hub
from smartpad_plugin.config.launch import RAY_WARNING, Environment, requested_fp8
from smartpad_plugin.config.mistakes import nearest, unknown_value
from smartpad_plugin.config.model import ModelShape, read_shape
from smartpad_plugin.config.trainer import Checkpointing, Expected, ModelInfo, TrainerInfo
from smartpad_plugin.config.values import Keys, whole_number
from smartpad_plugin.errors import ConfigError, bad_value
from smartpad_plugin.hooktypes import Loss
from smartpad_plugin.inspection.loss import ADDS_TOKEN_MEAN, OF_MICRO_BATCHES, pair_loss
from smartpad_plugin.planning.rounding import round_up

from .tuning import attends_by_mask, attention, is_on, read_tuning

HOST = "axolotl"
PLUGIN = "smartpad_axolotl.SmartPadPlugin"
DISTILLATION = Loss(None, "the kd plugin's targets belong to the rows of each micro-batch", known_within=True)

_NAMES = (PLUGIN, "smartpad_axolotl.plugin.SmartPadPlugin")
_SHORT_NAMES = ("smartpad", "smartpad_axolotl", "SmartPadPlugin", "smartpad.SmartPadPlugin")
_RL = ("dpo", "ipo", "orpo", "simpo", "kto", "grpo", "gdpo", "ebft")
_DEFAULT_SEQUENCE_LEN = 512
_DEFAULT_MULTIPLE = 64
_PACKERS = ("sample_packing", "eval_sample_packing", "pretraining_sample_concatenation", "batch_flattening")
_KNOWN_STAGES = ("sft", "pt", "rm", "dpo", "ipo", "orpo", "simpo", "kto")
_SPECIAL = ("pad_token", "eos_token", "unk_token")
_TOKENS_IN_A_TILE = 32_768
_UNKNOWN_TILES = (
    "`tiled_mlp` chooses its number of tiles by a row's length, and padding aligns only 1, 2 or 4 tiles for FP8. "
    "Set `tiled_mlp_num_shards`."
)


def read_facts(config: Mapping[str, Any], environment: Environment) -> RunFacts:
    keys = Keys(config)
    fp8, micro_batch = _fp8(keys), keys.count("micro_batch_size") or 1
    hub = Hub(keys.text("revision_of_model"))
    model = read_shape(keys.text("base_model_config") or keys.text("base_model"), hub)
    facts = RunFacts(
        host=HOST,
        stage=_stage(keys),
        model=replace(model, vocabulary=None) if keys.given("tokens") or keys.given("special_tokens") else model,
        fp8=fp8,
        sharding=_sharding(keys, model),
        micro_batch=micro_batch,
        accumulation=keys.count("gradient_accumulation_steps")
        or max((keys.count("batch_size") or 1) // micro_batch, 1),
        host_multiple=_host_multiple(keys, config),
        max_length=sequence_len(keys),
        pad_to_max_length=_pads_to_sequence_len(keys),
        host_layout=_host_layout(keys),
        isolation_hint=isolation_hint(keys),
        own_order=keys.first_set("group_by_length", "curriculum_sampling"),
        fixed_order=keys.first_set("streaming")
        or ("`pretraining_dataset`" if keys.given("pretraining_dataset") else None),
        batch_effect=keys.first_positive("neftune_noise_alpha"),
        tokenizer=keys.text("tokenizer_config") or keys.text("base_model_config") or keys.text("base_model"),
        special_tokens=tuple((name, token) for name in _SPECIAL if (token := keys.block("special_tokens").text(name))),
        compiled=(keys.text("torch_compile") or "").lower() == "true",
        wants_predictions=keys.flag("do_causal_lm_eval"),
        warnings=tuple(_warnings(keys, environment)),
        hub=hub,
        expected=_expected(keys, config.get("plugins")),
        gets_media=keys.given("processor_type"),
        tuning=read_tuning(keys, _stage(keys), model),
    )
    return _with_tiling(facts, keys) if keys.flag("tiled_mlp") else facts


def _with_tiling(facts: RunFacts, keys: Keys) -> RunFacts:
    count = keys.count("tiled_mlp_num_shards")
    facts = replace(facts, tiling=Tiling("`tiled_mlp`", count, _TOKENS_IN_A_TILE))
    unknown = facts.fp8 and count is None and facts.tiles_of_micro_batch(keys.block("smartpad").flag("packing")) > 2
    return replace(facts, warnings=(*facts.warnings, _UNKNOWN_TILES)) if unknown else facts


def _expected(keys: Keys, plugins: object) -> Expected:
    adapter = "ADAPTION_PROMPT" if keys.text("adapter") == "llama-adapter" else None
    model = ModelInfo(attention=attention(keys), checkpointing=_checkpointing(keys), unread_adapter=adapter)
    trainer = TrainerInfo(
        router_loss=keys.block("model_config").flag("output_router_logits"),
        tensor_parallel=(keys.count("tensor_parallel_size") or 1) > 1,
        offloads=is_on(keys, "activation_offloading") or is_on(keys, "layer_offloading"),
        updates_in_backward=(keys.text("optimizer") or "").endswith(("lomo", "layerwise")),
    )
    return Expected(_loss(keys, plugins), model, trainer, keys.flag("trust_remote_code"))


def _checkpointing(keys: Keys) -> Checkpointing:
    if "offload" in (keys.text("gradient_checkpointing") or "") or is_on(keys, "selective_checkpointing"):
        return "other"
    if is_on(keys, "gradient_checkpointing"):
        return "reentrant" if keys.block("gradient_checkpointing_kwargs").flag("use_reentrant") else "plain"
    by_fsdp = keys.block("fsdp_config").first_set("activation_checkpointing", "fsdp_activation_checkpointing")
    return "plain" if by_fsdp else "off"


def _loss(keys: Keys, plugins: object) -> Loss | None:
    if (stage := _stage(keys)) not in _KNOWN_STAGES:
        unknown = Loss(None, f"`rl: {stage}` builds its batches from what the model generates")
        return OF_MICRO_BATCHES if stage in ("grpo", "gdpo") else unknown
    if "integrations.kd." in str(plugins):
        return DISTILLATION
    diffusion = "integrations.diffusion." in str(plugins) and "the diffusion plugin"
    if own_loss := diffusion or keys.first_set("process_reward_model"):
        return Loss(None, f"{own_loss} has a loss that smartpad does not know")
    if stage == "orpo" or (stage == "simpo" and (keys.first_positive("cpo_alpha") or not keys.given("cpo_alpha"))):
        return Loss("pair", ADDS_TOKEN_MEAN, reads="row" if stage == "orpo" else "answer")
    return pair_loss(re.findall(r"\w+", keys.text("dpo_loss_type") or "")) if stage in ("dpo", "ipo") else None


def pads_only_by_default(config: Mapping[str, Any]) -> bool:
    """The host pads a reward model's rows to `sequence_len` unless it is told not to. smartpad tells it."""
    keys = Keys(config)
    chosen = keys.given("pad_to_sequence_len") or keys.flag("sample_packing") or _keeps_batches(keys)
    return keys.flag("reward_model") and not chosen


def _keeps_batches(keys: Keys) -> bool:
    return (keys.block("smartpad").text("batching") or "").lower() == "host"


def host_packing_off(config: Mapping[str, Any]) -> dict[str, bool]:
    return {key: False for key in _PACKERS if config.get(key)}


def is_listed(plugins: object) -> bool:
    """Raises for a misspelled name, which the host would skip."""
    names = [str(name).replace(":", ".") for name in plugins] if isinstance(plugins, list) else []
    for name in names:
        if name not in _NAMES and nearest(name, (*_NAMES, *_SHORT_NAMES), 0.9):
            raise misspelled_plugin(name)
    return any(name in _NAMES for name in names)


def misspelled_plugin(name: str) -> ConfigError:
    return ConfigError(f"`plugins` has `{name}`, which does not exist. Write `{PLUGIN}`.")


def _host_multiple(keys: Keys, config: Mapping[str, Any]) -> int:
    by_processor = keys.given("processor_type") and not keys.flag("sample_packing")
    if keys.given("rl") or by_processor or not keys.flag("pad_to_sequence_len", default=True):
        return 1
    multiple = whole_number(config.get("pad_to_multiple_of")) or _DEFAULT_MULTIPLE
    return round_up(sequence_len(keys), multiple) if pads_only_by_default(config) else multiple


def sequence_len(keys: Keys) -> int:
    return keys.count("sequence_len") or _DEFAULT_SEQUENCE_LEN


def _warnings(keys: Keys, environment: Environment) -> Iterator[str]:
    yield from unknown_value("rl", keys.text("rl"), _RL)
    if requested_fp8(environment) and not keys.flag("fp8"):
        yield "the launcher asks for FP8, but it will not be in effect: Axolotl resets it unless `fp8: true` is set."
    if keys.flag("use_ray"):
        yield RAY_WARNING


def _stage(keys: Keys) -> str:
    if rl := keys.text("rl"):
        return rl.lower()
    if keys.flag("reward_model"):
        return "rm"
    return "pt" if keys.given("pretraining_dataset") else "sft"


def _pads_to_sequence_len(keys: Keys) -> bool:
    packing = keys.flag("sample_packing")
    if keys.given("rl") or (not packing and (keys.given("processor_type") or _flattens(keys))):
        return False
    return keys.flag("pad_to_sequence_len", default=packing or (keys.flag("reward_model") and _keeps_batches(keys)))


def _host_layout(keys: Keys) -> HostLayout | None:
    if _flattens(keys):
        return HostLayout.BATCH_FLATTENING
    fixed = HostLayout.PAD_TO_SEQUENCE_LEN if _pads_to_sequence_len(keys) else None
    return next((HostLayout.of(key) for key in ("sample_packing", "balance_labels") if keys.flag(key)), fixed)


def isolation_hint(keys: Keys) -> str | None:
    """Pretraining's packs get a mask of ones, past which only FlashAttention finds their samples."""
    if not (_stage(keys) == "pt" and keys.flag("sample_packing")):
        return None
    if not keys.flag("pretrain_multipack_attn", True):
        return "`pretrain_multipack_attn: true` with FlashAttention"
    return "`attn_implementation: flash_attention_2`" if attends_by_mask(keys) else None


def _flattens(keys: Keys) -> bool:
    return (keys.text("batch_flattening") or "").lower() != "auto" and keys.flag("batch_flattening")


def _fp8(keys: Keys) -> Fp8 | None:
    # Axolotl has no such key and would drop it, though its FP8 is always TorchAO's.
    keys.choice("fp8_backend", ("auto", "torchao"))
    recipe = keys.block("fp8_config").choice("recipe", ("tensorwise", "rowwise", "rowwise_with_gw_hp"))
    return Fp8("torchao", recipe) if keys.flag("fp8") else None


def _sharding(keys: Keys, model: ModelShape) -> Sharding:
    block = keys.block("context_parallel")
    size = block.count("size") or keys.count("context_parallel_size") or keys.count("sequence_parallel_degree") or 1
    backend = block.choice("backend", ("auto", "ulysses", "ring", "usp"))
    ulysses, ring = block.count("ulysses_size"), block.count("ring_size")
    for name, degree in (("ulysses_size", ulysses), ("ring_size", ring)):
        if degree and size % degree:
            raise bad_value(f"context_parallel.{name}", degree, f"a divisor of the size, {size}")
    if keys.given("deepspeed") or backend == "ulysses":
        ulysses = size
    elif backend == "ring":
        ulysses = 1
    elif ulysses is None:
        # Left to itself the host splits heads as far as the KV heads allow, and makes a ring of the rest.
        ulysses = size // ring if ring else gcd(size, model.kv_heads or size)
    balance = block.choice("load_balance", ("auto", "none", "head_tail", "distflash"))
    return Sharding(
        ulysses=ulysses,
        ring=size // ulysses,
        balanced_ring=balance in ("auto", "head_tail"),
        engine="ringmaster" if size > 1 and not keys.given("deepspeed") else "deepspeed",
    )
