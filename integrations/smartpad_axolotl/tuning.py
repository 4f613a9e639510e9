"""Reads the keys of Axolotl's that bear on a run's memory and arithmetic."""

from smartpad_plugin.config.model import ModelShape
from smartpad_plugin.config.tuning import Adapter, Tuning, Zero, quantised_bytes
from smartpad_plugin.config.values import Keys, whole_number
from smartpad_plugin.planning.reach import sliding_window

_OTHER_ATTENTION = ("flex_attention", "xformers_attention", "sage_attention")
_LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel")
_KEEP_TABLES_NARROW = ("adapter", "fsdp_config", "deepspeed")
_CHUNKED_LOSSES = ("liger_fused_linear_cross_entropy", "chunked_cross_entropy")
_UNCOUNTED = (
    "activation_offloading",
    "layer_offloading",
    "selective_checkpointing",
    "tiled_mlp",
    "unfrozen_parameters",
)
_UNCOUNTED_DEGREES = ("tensor_parallel_size", "expert_parallel_size", "dp_replicate_size")
# The values of `fsdp_config` under which all is sharded, and stays on the GPU.
_FSDP = {
    "offload_params": ["false"],
    "sharding_strategy": ["full_shard"],
    "reshard_after_forward": ["true", "full_shard"],
}
_COUNTED_STAGES = ("sft", "pt", "rm", "dpo", "ipo", "orpo", "simpo", "kto")
# TRL's kernel makes no log-softmax.
_DPO_LOGIT_BYTES = 10.6


def read_tuning(keys: Keys, stage: str, model: ModelShape) -> Tuning:
    size = 2 if is_on(keys, "bf16", "auto") or any(is_on(keys, key) for key in ("fp16", "bfloat16", "float16")) else 4
    bits = model.bits or (4 if keys.flag("load_in_4bit") else 8 if keys.flag("load_in_8bit") else None)
    skips = keys.flag("cut_cross_entropy", default="integrations.cut_cross_entropy." in (keys.text("plugins") or ""))
    return Tuning(
        _adapter(keys) if keys.given("adapter") else None,
        quantised_bytes(bits) if bits else size,
        activation_bytes=size,
        quantises_experts=keys.flag("quantize_moe_experts"),
        optimizer=keys.text("optimizer") or Tuning.optimizer,
        zero=Zero(3, ranks=whole_number(keys.text("dp_shard_size")) or 1) if keys.given("fsdp_config") else Zero(),
        reference=stage in ("dpo", "ipo", "kto"),
        logit_bytes=_DPO_LOGIT_BYTES if stage in ("dpo", "ipo") else Tuning.logit_bytes,
        wide_tables=size == 2 and attends_by_mask(keys) and not (skips or any(map(keys.given, _KEEP_TABLES_NARROW))),
        chunks_logits=stage in ("sft", "pt") and (skips or keys.first_set(*_CHUNKED_LOSSES) is not None),
        own_kernels=keys.flag("liger_glu_activation") or _has_lora_kernels(keys),
        skips_masked=not attends_by_mask(keys) or (size == 2 and _packs_by_kernel(keys, model)),
        skips_unlabelled=skips,
        labels_prompts=stage == "pt" or (stage == "sft" and keys.flag("train_on_inputs")),
        uncounted=_uncounted(keys, stage, model),
    )


def is_on(keys: Keys, key: str, default: str = "false") -> bool:
    """For a key that takes words besides true and false."""
    return (keys.text(key) or default).lower() not in ("false", "no", "off", "0")


def attention(keys: Keys) -> str:
    usual = "eager" if keys.flag("eager_attention") else "sdpa"
    return keys.text("attn_implementation") or next((name for name in _OTHER_ATTENTION if keys.flag(name)), usual)


def attends_by_mask(keys: Keys) -> bool:
    return attention(keys) in ("sdpa", "eager") and not keys.flag("flash_attention")


def _packs_by_kernel(keys: Keys, model: ModelShape) -> bool:
    """In 16 bits on a GPU, the host gives SDPA's packs to torch's variable-length kernel, if no layer slides."""
    slides = sliding_window(model.text)
    return attention(keys) == "sdpa" and keys.flag("sample_packing") and keys.flag("sdpa_varlen", True) and not slides


def _adapter(keys: Keys) -> Adapter:
    return Adapter(
        whole_number(keys.text("lora_r")) or Adapter.rank,
        () if keys.flag("lora_target_linear") else keys.words("lora_target_modules"),
        dropout=keys.first_positive("lora_dropout") is not None,
        dora=keys.flag("peft_use_dora"),
        on_experts=keys.given("lora_target_parameters"),
        whole=keys.words("lora_modules_to_save"),
    )


def _has_lora_kernels(keys: Keys) -> bool:
    """The host turns them on by itself for most runs with LoRA."""
    if any(map(keys.given, _LORA_KERNELS)):
        return keys.flag("lora_mlp_kernel")
    is_spared = keys.given("rl") or keys.first_set("load_in_8bit", "trust_remote_code")
    return keys.text("adapter") in ("lora", "qlora") and not is_spared


def _uncounted(keys: Keys, stage: str, model: ModelShape) -> str | None:
    if stage not in _COUNTED_STAGES:
        return f"`rl: {stage}`"
    if model.quantisation and not model.bits:
        return f"a model stored in {model.quantisation}"
    if keys.given("model_quantization_config"):
        return "`model_quantization_config`"
    fsdp = {key: keys.block("fsdp_config").text(key) or keys.block("fsdp_config").text(f"fsdp_{key}") for key in _FSDP}
    if key := next((key for key, value in fsdp.items() if value and value.lower() not in _FSDP[key]), None):
        return f"`fsdp_config.{key}`"
    found = [key for key in _UNCOUNTED if is_on(keys, key)]
    found += [key for key in _UNCOUNTED_DEGREES if (whole_number(keys.text(key)) or 1) > 1]
    found += ["gradient_checkpointing: offload"] * ("offload" in (keys.text("gradient_checkpointing") or ""))
    found += ["optimizer"] * (keys.text("optimizer") or "").startswith(("galore", "apollo"))
    return f"`{found[0]}`" if found else None
