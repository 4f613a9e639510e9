"""The real host on the simulated GPU: stock's training, with about as many syncs.

Each case runs in one host, and by `make test-sweep` in both.
"""

import os
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pytest
import torch
from transformers import TrainerCallback

from harness import data
from harness.compare import assert_close_in_bf16, assert_same_training
from harness.families import CHAT_TEMPLATES, TEMPLATES, save_family
from harness.gpu import runtime, syncs
from harness.gpu.memory import with_capacity
from harness.hosts import HOST
from harness.models import no_dropout, save_model
from harness.vision import save_conversations
from smartpad_plugin.step.costs import Costs

pytestmark = pytest.mark.simulated

SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 16}
DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
WIDE = {"intermediate_size": 1024}  # Its activations then outweigh the allocator's smallest segments.
IMAGES = [1, 1, 2, 1, 0, 1, 1, 0] * 3
ON_THE_GPU = {"llamafactory": {"use_cpu": False}, "axolotl": {"dataloader_pin_memory": True}}[HOST]


@dataclass
class Case:
    host: str
    """The one that runs it outside the sweep."""
    precision: str = "bf16"
    model: str = "llama"
    options: dict = field(default_factory=dict)
    capability: int = 80
    system_prompt: bool = False


LORA = {"lora": True, "checkpointing": True}
PACKED = {"llamafactory": {"neat_packing": True}, "axolotl": {"sample_packing": True}, "micro_batch": 1}
ROUTED = {"llamafactory": {"moe_aux_loss_coef": 0.1}, "axolotl": {"model_config": {"output_router_logits": True}}}
# A sync for each micro-batch shows only in a step that has many.
MANY = {"micro_batch": 2, "accumulation": 7, "learning_rate": 0.005}
CASES = {
    "float32": Case("axolotl", "float32"),
    "bf16": Case("llamafactory"),
    # Stock Axolotl cannot tune all weights in fp16.
    "fp16": Case("llamafactory", "fp16", options={"lora": HOST == "axolotl"}),
    "lora": Case(HOST, options=LORA),
    "evaluation": Case("llamafactory", options={"evaluate": True, "keys": {"eval_steps": 2}}),
    "packs": Case(HOST, options=PACKED | LORA | {"max_length": 384}),
    "shared prefixes": Case("axolotl", options=LORA, system_prompt=True),
    "dpo": Case(HOST, options={"stage": "dpo", "learning_rate": 0.005} | LORA),
    "kto": Case(HOST, options={"stage": "kto"} | MANY | LORA),
    "reward model": Case("llamafactory", options={"stage": "rm", "learning_rate": 0.005}),
    "router's loss": Case(HOST, model="mixtral", options=ROUTED | MANY),
    "hybrid": Case("llamafactory", model="qwen3_5_text", options={"accumulation": 1, "learning_rate": 0.005}),
    "images": Case("axolotl", model="qwen3_vl", options={"learning_rate": 0.01}),
    "images that attend both ways": Case(HOST, "float32", "gemma3", {"learning_rate": 0.01}),
    "T4": Case("axolotl", "fp16", options=LORA, capability=75),
}
CHOSEN = [name for name, case in CASES.items() if case.host == HOST or os.environ.get("SMARTPAD_SWEEP")]


class Syncs(TrainerCallback):
    """Counts them for each step, with its data, its log and its evaluation."""

    def __init__(self):
        self.totals, self._counting = [], None

    def follow(self, trainer):
        no_dropout(trainer)
        trainer.add_callback(self)

    def on_step_begin(self, *_, **__):
        self.on_train_end()
        self._counting = syncs.counting()
        self.totals.append(self._counting.__enter__())

    def on_train_end(self, *_, **__):
        if self._counting:
            self._counting.__exit__(None, None, None)
            self._counting = None


@pytest.fixture(scope="module")
def make(job, tmp_path_factory):
    rows = data.instructions(43)
    start = "Answer with care, and list every item. " * 3
    prompted = [{**row, "instruction": start + row["instruction"]} for row in rows]

    @cache
    def model(kind, layers):
        folder, shape = tmp_path_factory.mktemp(kind), {**SHAPE, "num_hidden_layers": layers}
        if kind in TEMPLATES:
            return save_family(folder, kind, **shape)
        hybrid = DELTA_NET | {"layer_types": ["linear_attention", "full_attention"] * (layers // 2)}
        own = {"mixtral": EXPERTS, "qwen3_5_text": hybrid, "qwen2": WIDE}.get(kind, {})
        return save_model(folder, rows, model_type=kind, **shape | own)

    def make_job(case, stock, layers=2):
        options = {**case.options, "model": model(case.model, layers), "stock": stock}
        own = ON_THE_GPU | options.pop(HOST, {})
        if case.model in TEMPLATES:
            options |= {"stage": "vision", "data": images(), "max_length": 1024}
            own |= {"template": TEMPLATES[case.model]} if HOST == "llamafactory" else {}
            own |= {"chat_template": CHAT_TEMPLATES[case.model]} if HOST == "axolotl" else {}
        if case.system_prompt:
            options["data"] = data.write(tmp_path_factory.mktemp("data") / "rows.json", prompted)
        keys = {"bf16": case.precision == "bf16", "fp16": case.precision == "fp16", **options.get("keys", {})}
        return job(**options | {"keys": keys, HOST: own})

    images = cache(lambda: save_conversations(tmp_path_factory.mktemp("images"), IMAGES))
    return make_job


def run(job, step=1, prepare=lambda: None):
    """Returns the record, and the syncs of one step. The first has the probe, and the last draws no data."""
    counter = Syncs()
    try:
        record = job.run(lambda trainer: (counter.follow(trainer), prepare()))
    finally:
        counter.on_train_end()
    return record, counter.totals[step]


def assert_few_syncs(ours, stock):
    assert 0 < ours.total() <= 1.1 * stock.total() + 4, f"more: {ours - stock}\nfewer: {stock - ours}"


def added_by_code(ours, stock):
    """Before an evaluation the cache is emptied once. That is a `cudaFree` for each segment that happens to be idle."""
    return max(ours.total() - ours["cudaFree"] - (stock.total() - stock["cudaFree"]), 0)


@pytest.mark.parametrize("name", CHOSEN)
def test_the_training_is_the_stock_hosts_with_no_more_syncs(make, varlen_calls, name):
    case = CASES[name]
    with runtime.device(capability=case.capability):
        (stock, stock_syncs), (ours, our_syncs) = run(make(case, True)), run(job := make(case, False))
        calls = list(varlen_calls)
        deep_stock, deep_ours = (run(make(case, is_stock, layers=4))[1] for is_stock in (True, False))
    report = job.report()
    assert ours.trainer.args.device.type == "cuda"
    assert ours.flattened
    assert report["positions"] < report["stock_positions"]
    assert bool(calls) == (case.precision != "float32" and case.capability >= 80)
    if case.system_prompt:
        assert any(keys > queries for queries, keys in calls)
    if job.evaluate:
        assert {len(batch["input_ids"]) for batch in ours.eval_layer_batches} == {1}
        np.testing.assert_allclose(ours.logged("eval_loss"), stock.logged("eval_loss"), rtol=5e-3)
    if case.precision == "float32":
        assert_same_training(ours, stock)
    else:
        assert_close_in_bf16(ours, stock, pairs=job.stage in ("dpo", "kto", "rm"))
    assert_few_syncs(our_syncs, stock_syncs)
    assert_few_syncs(deep_ours, deep_stock)
    assert added_by_code(deep_ours, deep_stock) <= added_by_code(our_syncs, stock_syncs)


def test_a_capacity_that_forces_a_split_and_a_retry(make, varlen_calls, said, tmp_path, monkeypatch):
    """The first pass's estimate is made too low, since it would foresee this."""
    monkeypatch.setattr(Costs, "peaks", lambda _, load, ladder, training: np.ones(3 * ladder.layers + 1))
    long = [row for row in data.instructions(999, scale=60) if 300 < len(row["instruction"] + row["output"]) < 450]
    rows = data.write(tmp_path / "rows.json", long[:64])
    case = Case(HOST, model="qwen2", options={"data": rows, "micro_batch": 16, "accumulation": 1, "steps": 4})
    excess, resting = [], []
    for layers in (2, 4):
        with with_capacity(8e9) as state:
            stock, stock_syncs = run(make(case, True, layers), prepare=lambda: resting.append(state.used))
        stock, room = stock.detached(), 0.4 * (state.most_used - resting[-1])

        def leave_little(room=room, state=state):
            state.capacity = state.used + int(room)

        with with_capacity(8e9), pytest.raises(torch.OutOfMemoryError):
            run(make(case, True, layers), prepare=leave_little)
        with with_capacity(8e9):
            ours, our_syncs = run(make(case, False, layers), 2, leave_little)
            assert torch.cuda.memory_stats()["num_ooms"] > 0
        assert any("ran out of memory" in line for line in said)
        assert varlen_calls
        assert ours.steps.count(0) > 2
        assert_close_in_bf16(ours, stock)
        assert_few_syncs(our_syncs, stock_syncs)
        excess.append(max(our_syncs.total() - stock_syncs.total(), 0))
    assert excess[1] <= excess[0]
