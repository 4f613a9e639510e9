"""Runs whose samples stay in their micro-batch, in the real host. `make test-sweep` runs every one, also on ranks."""

import os
from functools import cache

import numpy as np
import pytest

from harness import data
from harness.compare import TOLERANCE, assert_same_training
from harness.hosts import HOST
from harness.models import save_model
from harness.ranks import ROOT, run_on_ranks

SWEEP = bool(os.environ.get("SMARTPAD_SWEEP"))
ROUTED = {"llamafactory": {"moe_aux_loss_coef": 0.1}, "axolotl": {"model_config": {"output_router_logits": True}}}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}
MODELS = {
    "mixtral": {"num_local_experts": 4, **EXPERTS},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 24, "head_dim": 4, **EXPERTS},
}
CASES = {"kto": {"stage": "kto", "learning_rate": 0.005}, **dict.fromkeys(MODELS, ROUTED)}
CASES |= {
    "llamafactory": {"asft": {"keys": {"use_asft_loss": True}}},
    "axolotl": {"grpo": {"stage": "grpo", "learning_rate": 0.005, "micro_batch": 4, "accumulation": 2}},
}[HOST]
DAILY = ["kto", "mixtral"] if HOST == "llamafactory" else ["qwen3_moe", "grpo"]
ZERO_3 = {"deepspeed": str(ROOT / "configs" / "deepspeed" / "zero3.json")}


@pytest.fixture(scope="module")
def make(job, tmp_path_factory):
    @cache
    def model(kind):
        return save_model(tmp_path_factory.mktemp(kind), data.instructions(43), model_type=kind, **MODELS[kind])

    def make_job(name, stock, keys=None):
        # Rounding can turn a near tie between two experts, after which the curves part a little.
        options = {"steps": 20, "checkpointing": True, "learning_rate": 0.01, "accumulation": 1, **CASES[name]}
        options |= {"model": model(name)} if name in MODELS else {}
        return job(stock=stock, **options | {"keys": options.get("keys", {}) | (keys or {})})

    return make_job


def assert_unpadded_and_the_same(ours, stock):
    positions = [sum(batch["input_ids"].numel() for batch in each.layer_batches) for each in (ours, stock)]
    assert len(stock.logged("loss")) == 20
    assert positions[0] < 0.9 * positions[1]
    assert len(ours.layer_batches) == len(stock.layer_batches)
    assert_same_training(ours, stock, floor=TOLERANCE / 100)
    for key in {key for entry in stock.history or stock.trainer.state.log_history for key in entry if "reward" in key}:
        np.testing.assert_allclose(ours.logged(key), stock.logged(key), rtol=TOLERANCE, atol=TOLERANCE, err_msg=key)


@pytest.mark.parametrize("name", CASES if SWEEP else DAILY)
def test_the_training_is_the_stock_hosts(make, name):
    ours = make(name, False)
    assert_unpadded_and_the_same(ours.run(), make(name, True).run())
    assert ours.report()["level"] == "call"
    assert ("skip" in ours.report()["declined"]) == (name not in MODELS)


@pytest.mark.sweep
def test_on_two_ranks(make, tmp_path):
    cases = [(name, {}) for name in CASES] + [(name, ZERO_3) for name in MODELS]
    jobs = {
        (number, stock): make(name, stock, {"ddp_backend": "gloo", **keys})
        for number, (name, keys) in enumerate(cases)
        for stock in (False, True)
    }
    records = run_on_ranks(jobs, tmp_path)
    for number in range(len(cases)):
        for ours, stock in zip(records[number, False], records[number, True], strict=True):
            assert_unpadded_and_the_same(ours, stock)
