"""Reads the keys of LLaMA-Factory's that bear on a run's memory and arithmetic."""

from smartpad_plugin.config.model import ModelShape
from smartpad_plugin.config.tuning import Adapter, Tuning, Zero, quantised_bytes
from smartpad_plugin.config.values import Keys, whole_number

_UNCOUNTED = ("use_galore", "use_apollo", "use_badam", "use_llama_pro", "use_unsloth", "use_unsloth_gc", "use_kt")
# For pairs it keeps both models' logits in float32, beside their log-softmax. A reward model's get no gradient.
_LOGIT_BYTES = {"dpo": 20, "kto": 20, "rm": 8}
_DEQUANTISED = (None, "mxfp4", "fp8")


def read_tuning(keys: Keys, stage: str, model: ModelShape) -> Tuning:
    """What trains is in float32, except under `pure_bf16`. On a GPU, what is frozen is in 16 bits."""
    kind, pure = (keys.text("finetuning_type") or "lora").lower(), keys.flag("pure_bf16")
    adapter, liger = _adapter(keys) if kind in ("lora", "oft") else None, keys.flag("enable_liger_kernel")
    narrow = pure or keys.flag("bf16") or keys.flag("fp16") or (adapter and not keys.flag("use_cpu"))
    weights: float = 2 if pure or (adapter and narrow) else 4
    if bits := model.bits or keys.count("quantization_bit"):
        weights = quantised_bytes(bits, keys.flag("double_quantization", True))
    return Tuning(
        adapter,
        weights,
        activation_bytes=2 if narrow else 4,
        optimizer=keys.text("optim") or Tuning.optimizer,
        zero=Zero(3 if keys.given("fsdp") else 0),
        reference=stage == "kto" or (stage == "dpo" and keys.text("pref_loss") not in ("orpo", "simpo")),
        logit_bytes=_LOGIT_BYTES.get(stage, Tuning.logit_bytes),
        chunks_logits=liger and stage in ("pt", "sft"),
        own_kernels=liger,
        skips_masked=uses_flash(keys),
        labels_prompts=stage == "pt" or (stage == "sft" and keys.flag("train_on_prompt")),
        on_cpu=keys.flag("use_cpu"),
        uncounted=_uncounted(keys, stage, kind, model),
    )


def _uncounted(keys: Keys, stage: str, kind: str, model: ModelShape) -> str | None:
    found = {
        "PPO": stage == "ppo",
        f"`finetuning_type: {kind}`": kind not in ("lora", "full"),
        f"a model stored in {model.quantisation}": not model.bits and model.quantisation not in _DEQUANTISED,
        "this kind of `fsdp`": set(keys.words("fsdp")) - {"full_shard", "auto_wrap", "True"},
    }
    return next((name for name, is_set in found.items() if is_set), None) or keys.first_set(*_UNCOUNTED)


def attention(keys: Keys, model: ModelShape) -> str:
    """Gemma 2 gets SDPA only if that is asked for."""
    chosen = (keys.text("flash_attn") or "auto").lower()
    is_eager = chosen == "disabled" or (chosen == "auto" and model.text.get("model_type") == "gemma2")
    return "eager" if is_eager else "sdpa"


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
