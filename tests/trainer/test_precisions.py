"""FP8, quantised weights and experts under smartpad's defaults. Each test runs on the CPU, and by `make gpu` on a GPU.

On the CPU, `harness.engine` stands in for Transformer Engine. The other libraries are the real ones.
"""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from torch.utils.checkpoint import CheckpointError
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, DataCollatorForSeq2Seq

from harness.compare import assert_close_in_bf16
from harness.engine import standing_in_for_the_engine
from harness.fp8 import cuda_shape_rule, to_float8
from harness.models import build_model
from smartpad_plugin.inspection.precision import fp8_layers
from smartpad_plugin.models.loss import cross_entropy
from smartpad_plugin.models.loss.output_layer import loss_in_chunks

SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def needs(device, installed):
    """LLaMA-Factory's environment on the CPU has no bitsandbytes."""
    return installed if device == "cuda" else pytest.importorskip


@pytest.fixture
def in_fp8(both, device, monkeypatch, installed, samples, tokenizer):
    """Trains as `accelerate launch` does with configs/accelerate/fp8_*.yaml, and with chunks of 128 positions."""
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")

    def train(backend, model=None):
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp8")
        monkeypatch.setenv("ACCELERATE_FP8_BACKEND", backend)
        monkeypatch.setattr(cross_entropy, "CHUNK_BYTES", (1, 1))
        stands_in = backend == "TE" and device == "cpu"
        if not stands_in:
            installed({"TE": "transformer_engine.pytorch", "AO": "torchao"}[backend])
        with standing_in_for_the_engine() if stands_in else nullcontext():
            model, data = model or partial(build_model, **SHAPE), samples(24, 40, 120)
            aligned = {"data_collator": DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=16)}
            return both(model, data=data, options=aligned, use_cpu=device == "cpu", max_steps=2)[:2]

    yield train
    AcceleratorState._reset_state()


def assert_acted(ours, stock):
    assert ours.flattened
    assert ours.padding < stock.padding / 2
    assert sum(ours.output_positions) < 0.9 * ours.real_tokens


@pytest.mark.parametrize("backend", ["TE", "AO"])
def test_fp8_through_accelerate(in_fp8, backend):
    stock, ours = in_fp8(backend)
    layers = [name for name, _ in fp8_layers(ours.trainer.model)]
    assert len(layers) >= 13
    assert ("lm_head" in layers) == (backend == "TE")
    assert ours.flattened
    assert ours.padding < stock.padding / 2
    assert ours.trainer._smartpad.strategy.uses("skip")
    np.testing.assert_allclose(ours.logged("loss"), stock.logged("loss"), rtol=1e-2)
    np.testing.assert_allclose(ours.logged("grad_norm"), stock.logged("grad_norm"), rtol=1e-1)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_the_product_under_cudas_shape_rule_is_the_float8_kernels(recipe):
    model, ids = build_model(**SHAPE, attention_bias=True), torch.arange(3, 19)[None]
    to_float8(model, recipe)

    def gradients():
        return torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))

    with cuda_shape_rule() as checked:
        found = gradients()
    assert checked
    torch.testing.assert_close(found, gradients(), rtol=1e-4, atol=1e-6)


def test_the_control_that_recomputes_the_engines_output_layer_fails(in_fp8, monkeypatch):
    monkeypatch.setattr(
        "smartpad_plugin.models.loss.objective.loss_in_chunks", lambda *given: loss_in_chunks(*given[:3])
    )
    with pytest.raises((CheckpointError, RuntimeError)):
        in_fp8("TE")


def test_a_launchers_transformer_engine_is_warned_of(in_fp8, said):
    in_fp8("TE", partial(build_model, tie_word_embeddings=True, **SHAPE))
    assert any(line.startswith("WARNING") and "unties the output layer" in line for line in said)


@pytest.fixture
def quantised(needs, device, tmp_path):
    """Makes a model with adapters. Some of its features are outliers for some tokens, as a pretrained model's are."""
    needs("bitsandbytes")
    model = build_model(**SHAPE)
    for layer in model.model.layers:
        layer.input_layernorm.weight.data[:16] = 2.3
    model.save_pretrained(tmp_path / "model")

    def load(**config):
        options = {"quantization_config": BitsAndBytesConfig(**config), "device_map": {"": device}}
        loaded = prepare_model_for_kbit_training(AutoModelForCausalLM.from_pretrained(tmp_path / "model", **options))
        torch.manual_seed(0)
        return get_peft_model(loaded, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))

    return load


def test_qlora(both, quantised, device):
    config = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    model = partial(quantised, bnb_4bit_compute_dtype=torch.bfloat16, **config)
    stock, ours, _ = both(model, use_cpu=device == "cpu", bf16=True, max_steps=2)
    assert_acted(ours, stock)
    assert_close_in_bf16(ours, stock)


def test_weights_in_8_bits(both, quantised, device):
    stock, ours, _ = both(partial(quantised, load_in_8bit=True), use_cpu=device == "cpu", bf16=True, max_steps=2)
    assert_acted(ours, stock)
    assert_close_in_bf16(ours, stock)
    model, ids = ours.trainer.model.eval(), torch.arange(3, 131, device=device).view(2, -1)
    beside = [model(torch.stack([ids[0], other])).logits[0] for other in ids]
    assert not torch.equal(*beside), "no row's outliers changed another"


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_experts_in_bf16(both, device, kind):
    shape = {"num_local_experts": 8} if kind == "mixtral" else {"num_experts": 8, "moe_intermediate_size": 32}
    model = partial(build_model, kind, num_experts_per_tok=2, **shape, **SHAPE)
    stock, ours, _ = both(lambda: model().bfloat16(), use_cpu=device == "cpu", bf16=True, max_steps=2)
    assert_acted(ours, stock)
    assert_close_in_bf16(ours, stock)
