"""Compiled models. The `aot_eager` backend traces forward and backward as Inductor does, and builds no kernels."""

from functools import partial

import pytest
import torch

from harness.compare import assert_same_training
from harness.graphs import counting_graphs
from harness.models import build_model
from smartpad_plugin import attach
from smartpad_plugin.models.attention import compiled

COMPILED = {"torch_compile": True, "torch_compile_backend": "aot_eager"}
WINDOWED = partial(build_model, "mistral", sliding_window=9, num_hidden_layers=1)
LEARNED = {"max_position_embeddings": 128, "ffn_dim": 32, "word_embed_proj_dim": 48, "dropout": 0.0}


def train(trainer, model, active, **options):
    record = trainer(model(), max_steps=12, **options, **COMPILED if active else {})
    if active:
        attach(record.trainer)
    record.trainer.train()
    return record


@pytest.mark.parametrize(("model", "static"), [(WINDOWED, True), (build_model, False)])
def test_few_graphs_and_no_break(trainer, model, static):
    options = {"gradient_checkpointing": not static, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 6}
    stock = train(trainer, model, False, **options)
    with counting_graphs(static) as counted:
        ours = train(trainer, model, True, **options)
    assert 1 < len(set(ours.lengths)) <= 4
    if counted["breaks"]:  # The newest `kernels` breaks the graph under checkpointing, with or without smartpad.
        with counting_graphs(static) as without:
            trainer(model(), max_steps=12, **options, **COMPILED).trainer.train()
        assert all(counted[name] <= without[name] for name in counted)
    else:
        assert counted["graphs"] == (len(set(ours.lengths)) if static else 2)
    assert len(ours.batches) < len(stock.batches)
    assert ours.padding < 0.12
    assert_same_training(ours, stock)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_steps_too_small_to_fill_the_sizes_keep_the_hosts_layout(trainer, samples, said, accumulation):
    """The control insists on the sizes. No graph is needed to count positions."""

    def positions(**settings):
        step = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": accumulation}
        record = trainer(data=samples(60, longest=300), max_steps=60 // accumulation, **step, **COMPILED)
        attach(record.trainer, pad_to_multiple_of=8, **settings)
        with torch._dynamo.config.patch(disable=True):
            record.trainer.train()
        return sum(record.lengths)

    rows = positions(batching="host")
    assert positions() == rows
    assert any("batching = host: a compiled model's few sizes would compute" in line for line in said)
    assert positions(batching="flatten") > 1.08 * rows


@pytest.mark.parametrize("model", [partial(build_model, "opt", **LEARNED), build_model], ids=["a table", "RoPE"])
def test_the_filling_of_a_short_step_stays_within_the_samples_positions(both, samples, model):
    """An epoch's last step has one sample, and the smallest size is longer than the table."""
    step = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4, "max_steps": 3}
    with torch._dynamo.config.patch(disable=True):
        stock, ours, _ = both(model, data=samples(65, 40, 120), **step, **COMPILED)
    assert (ours.batches[-1]["attention_mask"] == 0).sum() > LEARNED["max_position_embeddings"]
    assert max(int(batch["position_ids"].max()) for batch in ours.batches) < 120
    assert_same_training(ours, stock)


def test_the_probe_finds_lost_boundaries_and_the_control_fails(trainer, monkeypatch, said, blind):
    monkeypatch.setattr(compiled, "_lengths", lambda bounds: (int(bounds[-1]),))
    stock = train(trainer, WINDOWED, False)
    with torch.compiler.set_stance("default"), torch._dynamo.config.patch(disable=True):
        assert_same_training(train(trainer, WINDOWED, True), stock)
        assert any("batching = host: in the probe" in line for line in said)
        blind()
        with pytest.raises(AssertionError, match="loss"):
            assert_same_training(train(trainer, WINDOWED, True), stock)


def test_what_needs_hooks_or_has_no_lengths_keeps_the_hosts_layout(trainer):
    assert attach(trainer(**COMPILED).trainer).batching == "flatten"
    assert attach(trainer(**COMPILED).trainer, tokens_per_pass=None).batching == "host"
    for model in (build_model(attention="eager"), build_model("lfm2", layer_types=["conv", "full_attention"])):
        model.model.layers[0].compile()
        assert attach(trainer(model).trainer).batching == "host"
