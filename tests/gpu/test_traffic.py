"""What a step launches and moves at full width, on tensors without values."""

import numpy as np
import pytest
import torch

from benchmarks.modelled.workloads import LLAMA_1B
from harness.gpu import operators, runtime
from harness.gpu.clock import modelling
from harness.gpu.memory import with_capacity
from harness.models import build_model
from smartpad_plugin import ModelSupport, attach
from smartpad_plugin.models.loss import cross_entropy
from smartpad_plugin.passes.build import Targets
from smartpad_plugin.patching import around

pytestmark = pytest.mark.simulated

SHORT = (20 + np.random.default_rng(0).gamma(1.6, 130, 32).astype(int)).tolist()


@pytest.mark.parametrize(
    ("attention", "precision", "lengths"),
    [("eager", "bf16", SHORT), ("sdpa", "bf16", [250] * 4), ("sdpa", "fp16", [250] * 32)],
    ids=["eager attention on 32 samples", "a float32 output layer under bf16", "under fp16 on a T4"],
)
def test_a_step_of_llama_1b_is_near_the_stock_one(trainer, attention, precision, lengths):
    """Every token has a label, which leaves the output layer nothing to skip, and every layer is recomputed."""
    rng, clocks = np.random.default_rng(0), []
    data = [dict.fromkeys(("input_ids", "labels"), rng.integers(3, 2048, each).tolist()) for each in lengths]
    step = {"per_device_train_batch_size": len(data), "gradient_accumulation_steps": 1, "max_steps": 1}

    def counting(original, *args, **kwargs):
        with modelling() as clock:
            clocks.append(clock)
            return original(*args, **kwargs)

    for active in (False, True):
        with with_capacity(80e9, without_values=True), runtime.device(capability=80 if precision == "bf16" else 75):
            with torch.device("cuda"):
                model = build_model(attention=attention, **LLAMA_1B)
            record = trainer(model, data, gradient_checkpointing=True, **step, **{precision: True})
            if active:
                attach(record.trainer)
            around(record.trainer, "training_step", counting)
            record.trainer.train()
    stock, ours = clocks
    assert record.trainer._smartpad.strategy.uses("skip")
    assert record.flattened
    assert ours.operators <= 1.5 * stock.operators
    assert ours.moved_bytes <= 1.1 * stock.moved_bytes


@pytest.mark.parametrize(
    ("host_positions", "dtype", "sizes"),
    [
        (100, torch.bfloat16, [640] * 8),
        (1024, torch.bfloat16, [1792, 1792, 1536]),
        (1024, torch.float32, [1024] * 5),
        (100_000, torch.bfloat16, [2560] * 2),
    ],
)
def test_a_chunk_takes_the_memory_of_one_copy_of_the_hosts_logits(monkeypatch, host_positions, dtype, sizes):
    """With Llama's vocabulary. The weight is in float32, and is cast once."""
    chunks, casts = [], []

    def note(name, given, inputs, results):
        if name == "mm" and results[0].shape[1] == 128_256:
            chunks.append(len(results[0]))
        casts.append(name == "copy_" and given["src"].data_ptr() == layer.weight.data_ptr())

    with with_capacity(8e9, without_values=True), torch.device("cuda"):
        layer, indices = torch.nn.Linear(64, 128_256, bias=False), torch.zeros(5120, dtype=torch.long)
        targets = Targets(indices, indices, torch.ones(5120), 5120, host_positions)
        monkeypatch.setattr(operators, "observers", [note])
        with torch.autocast("cuda", torch.bfloat16, dtype == torch.bfloat16):
            cross_entropy.linear_loss(layer, torch.zeros(5120, 64), targets, ModelSupport()).backward()
    assert (chunks, sum(casts)) == (sizes, dtype != torch.float32)
