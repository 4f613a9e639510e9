"""Needs a CUDA card. `make gpu` runs these, and those of test_precisions.py."""

import contextlib
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DataCollatorWithFlattening

from harness.card import noting_plans
from harness.compare import assert_close_in_bf16, assert_same_training, sample_losses
from harness.fp8 import to_float8
from harness.graphs import counting_graphs
from harness.models import build_model, changing
from smartpad_plugin import attach
from smartpad_plugin.models import attention, cross_entropy
from smartpad_plugin.seams import around
from smartpad_plugin.trainer.attach import attachment_of

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")]

SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
MODELS = pytest.mark.parametrize(
    "model", [partial(build_model, **SHAPE), partial(build_model, "mistral", sliding_window=25, **SHAPE)]
)


@MODELS
@pytest.mark.parametrize("layout", ["flatten", "regroup"])
def test_float32_is_exact(both, model, layout):
    stock, ours, _ = both(model, {"batching": layout}, use_cpu=False, tf32=False)
    assert ours.flattened == (layout == "flatten")
    assert ours.padding < stock.padding
    assert_same_training(ours, stock)


@MODELS
@pytest.mark.parametrize("checkpointing", [False, True])
def test_bf16_trains_through_the_varlen_kernel(both, monkeypatch, model, checkpointing):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no variable-length kernel")
    real, trained = attention.attend_varlen, []
    monkeypatch.setattr(attention, "attend_varlen", lambda *a: (trained.append(torch.is_grad_enabled()), real(*a))[1])
    stock, ours, line = both(model, use_cpu=False, bf16=True, gradient_checkpointing=checkpointing)
    assert "batching = flatten" in line
    assert any(trained)
    assert_close_in_bf16(ours, stock)


@pytest.mark.parametrize("kind", ["sdpa", "eager"])
def test_fp16_trains_under_the_loss_scaler(both, monkeypatch, kind):
    real, chunks = cross_entropy._losses, []
    monkeypatch.setattr(cross_entropy, "_losses", lambda *a: (chunks.append(a[0].dtype), real(*a))[1])
    stock, ours, _ = both(partial(build_model, attention=kind, **SHAPE), use_cpu=False, fp16=True)
    assert ours.flattened
    assert set(chunks) == {torch.float16}
    assert_close_in_bf16(ours, stock)


def test_without_the_varlen_kernel_sdpa_needs_only_its_efficient_one(trainer):
    """As on a T4. The math kernel would keep every score."""
    ours = trainer(build_model(**SHAPE), use_cpu=False, tf32=False)
    attach(ours.trainer)

    def efficiently(original, *args, **kwargs):
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return original(*args, **kwargs)

    around(ours.trainer, "training_step", efficiently)
    ours.trainer.train()
    assert ours.flattened


def test_a_hybrid_trains_through_fla_with_few_numbers_of_rows(both, installed, monkeypatch):
    code, rows = installed("fla.ops.gated_delta_rule.chunk"), []
    real = code.chunk_gated_delta_rule_fwd
    monkeypatch.setattr(
        code, "chunk_gated_delta_rule_fwd", lambda **given: (rows.append(len(given["q"])), real(**given))[1]
    )
    heads = {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
    }
    model = partial(build_model, "qwen3_5_text", layer_types=["linear_attention", "full_attention"], **heads, **SHAPE)
    stock, ours, _ = both(model, use_cpu=False, bf16=True)
    assert ours.flattened
    assert set() < set(rows[-len(ours.batches) :]) <= {1, 2, 4, 8, 16}
    assert_close_in_bf16(ours, stock)


@pytest.mark.parametrize("bf16", [False, True], ids=["in buckets", "by the kernel"])
def test_a_compiled_model_gets_few_sizes(trainer, bf16):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 6, "max_steps": 12}
    options |= {"use_cpu": False, "tf32": False, "bf16": bf16}
    stock, ours = (trainer(build_model(**SHAPE), torch_compile=compiled, **options) for compiled in (False, True))
    stock.trainer.train()
    attach(ours.trainer)
    with counting_graphs() as counted:
        ours.trainer.train()
    assert ours.flattened
    assert 0 < counted["graphs"] <= 4 >= len(set(ours.lengths))
    (assert_close_in_bf16 if bf16 else assert_same_training)(ours, stock)


def test_flash_attention(both, installed):
    installed("flash_attn")
    stock, ours, line = both(partial(build_model, attention="flash_attention_2", **SHAPE), use_cpu=False, bf16=True)
    assert "batching = flatten" in line
    assert_close_in_bf16(ours, stock)


@MODELS
@pytest.mark.parametrize("kernel", ["float32", "varlen", "flash_attention_2"])
def test_a_shared_start_is_computed_once(both, prompted, installed, monkeypatch, model, kernel):
    if kernel == "flash_attention_2":
        installed("flash_attn")
        model = partial(model, attention=kernel)
    real, forked = attention.attend_varlen, []
    monkeypatch.setattr(attention, "attend_varlen", lambda *a: (forked.append(a[3].forks), real(*a))[1])
    arguments = {"use_cpu": False, "tf32": False, "bf16": kernel != "float32", "gradient_checkpointing": True}
    stock, ours, _ = both(model, data=prompted(), **arguments)
    assert min(ours.logged("shared_token_share")) > 0.15
    assert any(forked) == (kernel == "varlen" and torch.cuda.get_device_capability() >= (8, 0))
    (assert_same_training if kernel == "float32" else assert_close_in_bf16)(ours, stock)


def test_the_probe_finds_a_leak_in_bf16(both, lose_boundaries):
    lose_boundaries()
    _, _, line = both(partial(build_model, **SHAPE), use_cpu=False, bf16=True)
    assert "changed its neighbour's output" in line


def in_torchao(model, installed):
    installed("torchao")
    to_float8(model)
    return contextlib.nullcontext()


def in_transformer_engine(model, installed):
    engine = installed("transformer_engine.pytorch")
    from accelerate.utils import convert_model

    with torch.no_grad():
        convert_model(model.model.layers.cuda(), _convert_ln=False)
    return engine.fp8_autocast(enabled=True)


@pytest.mark.parametrize("convert", [in_torchao, in_transformer_engine])
@pytest.mark.parametrize("multiple", ["auto", 1])
def test_fp8_trains_and_its_misaligned_control_fails(trainer, installed, convert, multiple):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no FP8")
    model = build_model(**SHAPE)
    autocast = convert(model, installed)
    record = trainer(model, use_cpu=False, bf16=True, per_device_train_batch_size=3)
    attach(record.trainer, pad_to_multiple_of=multiple, head_alignment=False, batching="host")
    control = pytest.raises((RuntimeError, AssertionError, ValueError), match=r"divisible|multiple of|CUBLAS|cuBLAS")
    with control if multiple == 1 else contextlib.nullcontext(), autocast:
        record.trainer.train()
    if multiple == "auto":
        assert {length % 16 for length in record.lengths} == {0}
        assert np.isfinite(record.logged("loss")).all()


def test_packing(trainer):
    losses = []
    for settings in ({"batching": "host"}, {"packing": True}):
        arguments = {"use_cpu": False, "tf32": False, "learning_rate": 0.0, "max_steps": -1, "num_train_epochs": 1}
        record = trainer(build_model(**SHAPE), **arguments)
        attach(record.trainer, max_length=128, **settings)
        losses.append(sample_losses(record.trainer))
        record.trainer.train()
    assert record.flattened
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)


def test_packs_under_flash_attention(both, prompted, installed):
    installed("flash_attn")
    options = {"data_collator": DataCollatorWithFlattening(return_flash_attn_kwargs=True)}
    model = partial(build_model, attention="flash_attention_2", **SHAPE)
    stock, ours, line = both(model, data=prompted(), options=options, use_cpu=False, bf16=True)
    assert "batching = flatten" in line
    assert 2 * sum(ours.layer_lengths) < sum(stock.layer_lengths)
    assert_close_in_bf16(ours, stock)


ONE_BY_SIXTEEN = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 16, "use_cpu": False}


def test_the_budget_grows_beyond_the_hosts_largest_micro_batch(both, samples):
    stock, ours, _ = both(partial(build_model, **SHAPE), data=samples(160), max_steps=10, bf16=True, **ONE_BY_SIXTEEN)
    assert max(ours.lengths) > 2 * max(stock.lengths)
    assert ours.steps.count(9) <= 2
    assert_close_in_bf16(ours, stock)


def test_layers_are_kept_and_the_cards_peak_is_as_foreseen(trainer, samples):
    options = {
        "data": samples(96, 200, 900),
        "max_steps": 8,
        "gradient_checkpointing": True,
        "bf16": True,
        "use_cpu": False,
    }
    stock, ours = (trainer(build_model(num_hidden_layers=6, **SHAPE), **options) for _ in range(2))
    stock.trainer.train()
    attach(ours.trainer)
    with noting_plans() as plans:
        ours.trainer.train()
    assert plans[-1].kept == 6
    assert attachment_of(ours.trainer).memory._model.correction < 1.1
    assert_close_in_bf16(ours, stock)


def test_a_step_that_really_runs_out_of_memory_is_redone(trainer, samples, said):
    def exhaust(gradient):
        if gradient.shape[1] > 200:
            torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")

    def watch(output):
        if output.requires_grad:
            output.register_hook(exhaust)
        return output

    stock, ours = (trainer(build_model(**SHAPE), samples(64), tf32=False, **ONE_BY_SIXTEEN) for _ in range(2))
    stock.trainer.train()
    changing(ours.trainer.model.model.layers[0].mlp, watch)
    attach(ours.trainer, tokens_per_pass=4096)
    ours.trainer.train()
    assert any("ran out of memory" in line for line in said)
    assert_same_training(ours, stock)
