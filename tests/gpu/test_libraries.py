"""What the simulated GPU cannot run. `make gpu` runs these on a real one."""

import contextlib
from functools import partial

import numpy as np
import pytest
import torch
from transformers import DataCollatorWithFlattening

from harness.compare import assert_close_in_bf16, assert_same_training
from harness.fp8 import to_float8
from harness.graphs import counting_graphs
from harness.models import build_model
from smartpad_plugin import attach
from tests.gpu.test_attention import MODELS, SHAPE

pytestmark = pytest.mark.gpu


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
    stock, ours, _ = both(model, bf16=True)
    assert ours.flattened
    assert set() < set(rows[-len(ours.batches) :]) <= {1, 2, 4, 8, 16}
    assert_close_in_bf16(ours, stock)


@pytest.mark.parametrize("bf16", [False, True], ids=["in buckets", "by the kernel"])
def test_a_compiled_model_gets_few_sizes(trainer, bf16):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 6, "max_steps": 12}
    options |= {"tf32": False, "bf16": bf16}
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
    stock, ours, line = both(partial(build_model, attention="flash_attention_2", **SHAPE), bf16=True)
    assert "batching = flatten" in line
    assert_close_in_bf16(ours, stock)


@MODELS
def test_a_shared_start_under_flash_attention(both, prompted, installed, model):
    installed("flash_attn")
    model = partial(model, attention="flash_attention_2")
    stock, ours, _ = both(model, data=prompted(), bf16=True, gradient_checkpointing=True)
    assert min(ours.logged("shared_token_share")) > 0.15
    assert_close_in_bf16(ours, stock)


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
        pytest.skip("this GPU has no FP8")
    model = build_model(**SHAPE)
    autocast = convert(model, installed)
    record = trainer(model, bf16=True, per_device_train_batch_size=3)
    attach(record.trainer, pad_to_multiple_of=multiple, head_alignment=False, batching="host")
    control = pytest.raises((RuntimeError, AssertionError, ValueError), match=r"divisible|multiple of|CUBLAS|cuBLAS")
    with control if multiple == 1 else contextlib.nullcontext(), autocast:
        record.trainer.train()
    if multiple == "auto":
        assert {length % 16 for length in record.lengths} == {0}
        assert np.isfinite(record.logged("loss")).all()


def test_packs_under_flash_attention(both, prompted, installed):
    installed("flash_attn")
    options = {"data_collator": DataCollatorWithFlattening(return_flash_attn_kwargs=True)}
    model = partial(build_model, attention="flash_attention_2", **SHAPE)
    stock, ours, line = both(model, data=prompted(), options=options, bf16=True)
    assert "batching = flatten" in line
    assert 2 * sum(ours.layer_lengths) < sum(stock.layer_lengths)
    assert_close_in_bf16(ours, stock)
