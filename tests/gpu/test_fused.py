"""Fused RMSNorm and LoRA on CUDA's code path."""

from functools import partial
from importlib import import_module

import pytest
import torch
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from harness.compare import assert_same_training
from harness.fused import FirstGradient, counting_fused, distance
from harness.models import build_model
from smartpad_plugin import attach
from smartpad_plugin.models.fused import norms
from smartpad_plugin.probe.norm_checks import check_norms
from tests.trainer.test_fused import REENTRANT, lora

CUDA = torch.device("cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", norms.NORMS)
def test_each_entry_gives_its_classs_results(name, dtype):
    family = name.removesuffix("RMSNorm").removesuffix("Text")
    config = next(config for config in CONFIG_MAPPING.values() if config.__name__ == f"{family}Config")
    cls = getattr(import_module(config.__module__.replace("configuration_", "modeling_")), name)
    norm = cls(32).to(CUDA, dtype)
    assert norms.fused_norm(norm)
    assert check_norms([norm], CUDA) is None


@pytest.mark.parametrize(
    "model",
    [build_model, partial(build_model, "qwen3", head_dim=4), partial(build_model, "gemma3_text", head_dim=4), lora],
    ids=["llama", "qwen3", "gemma3", "lora"],
)
def test_in_float32_the_training_is_stocks(both, model):
    with counting_fused() as counts:
        stock, ours, _ = both(model, max_steps=2, tf32=False, **REENTRANT)
    assert counts["norms"] >= 5 * len(ours.batches)
    assert_same_training(ours, stock)


@pytest.mark.parametrize("unnoticed", [False, True], ids=["the probe finds it", "the control"])
def test_a_wrong_epsilon(both, monkeypatch, said, unnoticed):
    fused = norms._fused
    monkeypatch.setattr(norms, "_fused", lambda states, weight, epsilon: fused(states, weight, 1000 * epsilon))
    if unnoticed:
        monkeypatch.setattr("smartpad_plugin.trainer.steps.fusing.check_norms", lambda *_: None)
    stock, ours, _ = both(max_steps=2, tf32=False)
    assert any("the norms stay the model's own" in line for line in said) != unnoticed
    if unnoticed:
        with pytest.raises(AssertionError, match="loss"):
            assert_same_training(ours, stock)
    else:
        assert_same_training(ours, stock)


def test_a_norm_that_another_library_has_replaced_stays_in_charge(monkeypatch):
    norm = LlamaRMSNorm(8)
    monkeypatch.setattr(LlamaRMSNorm, "forward", lambda _, states: states)
    assert norms.fused_norm(norm) is None


def test_a_small_weight_of_gemmas_is_not_rounded_away():
    norm = build_model("gemma3_text", head_dim=4).model.norm.to(CUDA, torch.bfloat16)
    torch.nn.init.constant_(norm.weight, 0.003)
    states = torch.randn(64, 48, device=CUDA, dtype=torch.bfloat16)
    assert (norms.fused_norm(norm)(norm, states) != norm(states)).float().mean() < 0.01


@pytest.mark.parametrize("upcast", [False, True], ids=["", "upcast_layernorm"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("adapter", [False, True], ids=["full", "lora"])
def test_under_autocast_the_gradient_is_as_near_to_float32s_as_stocks(trainer, adapter, precision, upcast):
    """The frozen weights are in 16 bits, and the float32 run has the same values."""

    def train(mixed, active):
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
        model = lora(dtype) if adapter else build_model()
        for name, weight in model.named_parameters():
            if not mixed or (upcast and "norm" in name):
                weight.data = weight.data.float()
        record = trainer(model, max_steps=1, tf32=False, max_grad_norm=1e9, **{precision: mixed}, **REENTRANT)
        if scaler := record.trainer.accelerator.scaler:
            scaler._init_scale = 256.0  # The first step would otherwise overflow, and be skipped.
        first = FirstGradient(record.trainer)
        if active:
            attach(record.trainer)
        record.trainer.train()
        return first.value

    with counting_fused() as counts:
        ours = train(True, True)
    assert (bool(counts["products"]), bool(counts["norms"])) == (adapter, not (adapter and upcast))
    exact = train(False, False)
    assert 0 < distance(ours, exact) <= 1.2 * distance(train(True, False), exact)
