"""The LoRA kernels that Axolotl turns on by default, in Triton's interpreter, and its QLoRA."""

from types import SimpleNamespace

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaAttention

from harness.compare import assert_same_training

DEFAULTS = {f"lora_{part}_kernel": None for part in ("mlp", "qkv", "o", "embedding")}
QLORA = {"adapter": "qlora", "load_in_4bit": True}


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """One kernel asks for its result on "cuda". The host also replaces attention's `forward` for good."""
    changed = {"empty": lambda *args, device, **options: torch.empty(*args, **options)}
    monkeypatch.setattr("axolotl.kernels.swiglu.torch", SimpleNamespace(**vars(torch) | changed))
    monkeypatch.setattr(LlamaAttention, "forward", LlamaAttention.forward)
    yield
    if "_original_forward" in vars(LlamaAttention):
        del LlamaAttention._original_forward


@pytest.mark.parametrize("keys", [DEFAULTS, QLORA], ids=["default kernels", "QLoRA"])
def test_the_training_is_the_hosts(job, keys):
    stock, ours = (
        job(lora=True, checkpointing=True, steps=2, axolotl=keys, stock=stock).run() for stock in (True, False)
    )
    layer = ours.trainer.model.base_model.model.model.layers[0]
    assert ("apply_lora_mlp" in layer.mlp.forward.__name__) == (keys is DEFAULTS)
    assert (type(layer.mlp.up_proj.base_layer).__name__ == "Linear4bit") == (keys is QLORA)
    assert ours.flattened
    assert sum(ours.output_positions) < ours.real_tokens
    assert_same_training(ours, stock)
