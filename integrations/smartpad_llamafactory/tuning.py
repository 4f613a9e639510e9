"""Reads the keys of LLaMA-Factory's that bear on a run's memory and arithmetic."""

from smartpad_plugin.config.model import ModelShape
from smartpad_plugin.config.tuning import Adapter, Tuning, Zero, quantised_bytes
from smartpad_plugin.config.values import Keys, whole_number

_UNCOUNTED = ("use_galore", "use_apollo", "use_badam", "use_llama_pro", "use_unsloth", "use_unsloth_gc", "use_kt")
# It keeps the logits of both models in float32, beside their log-softmax.
_PAIR_LOGIT_BYTES = 20


def read_tuning(keys: Keys, stage: str, model: ModelShape) -> Tuning:
    """What trains is in float32, except under `pure_bf16`."""
    kind, pure = (keys.text("finetuning_type") or "lora").lower(), keys.flag("pure_bf16")
    adapter = _adapter(keys) if kind in ("lora", "oft") else None
    narrow, liger = pure or keys.flag("bf16") or keys.flag("fp16"), keys.flag("enable_liger_kernel")
    weights: float = 2 if pure or (adapter and narrow) else 4
    if bits := model.bits or keys.count("quantization_bit"):
        weights = quantised_bytes(bits, keys.flag("double_quantization", True))
    offloads = "offload" in (keys.text("fsdp") or "")
    uncounted = "PPO" if stage == "ppo" else None if kind in ("lora", "full") else f"`finetuning_type: {kind}`"
    return Tuning(
        adapter,
        weights,
        2 if narrow else 4,
        keys.text("optim") or Tuning.optimizer,
        Zero(3, False, offloads, offloads) if keys.given("fsdp") else Zero(),
        reference=stage == "kto" or (stage == "dpo" and keys.text("pref_loss") not in ("orpo", "simpo")),
        logit_bytes=_PAIR_LOGIT_BYTES if stage in ("dpo", "kto") else Tuning.logit_bytes,
        chunks_logits=liger and stage in ("pt", "sft"),
        own_kernels=liger,
        skips_masked=uses_flash(keys),
        labels_prompts=stage == "pt" or (stage == "sft" and keys.flag("train_on_prompt")),
        uncounted=uncounted or keys.first_set(*_UNCOUNTED),
    )


def uses_flash(keys: Keys) -> bool:
    return (keys.text("flash_attn") or "").startswith("fa")


def _adapter(keys: Keys) -> Adapter:
    return Adapter(
        whole_number(keys.text("lora_rank")) or Adapter.rank,
        keys.words("lora_target"),
        dropout=keys.first_positive("lora_dropout") is not None,
        dora=keys.flag("use_dora"),
        whole=keys.words("additional_target"),
    )
