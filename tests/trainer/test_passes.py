"""`tokens_per_pass` on a plain Trainer."""

import math
from collections import Counter

import datasets
import pytest
import torch
from accelerate import DeepSpeedPlugin
from transformers import Trainer, TrainerCallback

from harness.compare import assert_same_training, samples_in
from harness.models import build_model
from smartpad_plugin import ConfigError, attach
from smartpad_plugin.trainer.attach import attachment_of

ONE_BY_EIGHT = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}


class Events(TrainerCallback):
    def __init__(self, *more):
        self.seen = []
        for name in ("step_begin", "pre_optimizer_step", "step_end", "epoch_end", "log", *more):
            setattr(self, f"on_{name}", lambda _, state, *a, name=name, **k: self.seen.append((name, state.epoch)))


@pytest.mark.parametrize("more", [(), ("substep_end",)])
def test_callbacks_and_counters_stay_the_trainers(trainer, more):
    events, options = (Events(*more), Events(*more)), {**ONE_BY_EIGHT, "include_num_input_tokens_seen": "non_padding"}
    stock, ours = (trainer(options={"callbacks": [each]}, max_steps=6, **options) for each in events)
    attach(ours.trainer)
    for record in (stock, ours):
        record.trainer.train()
    assert (len(ours.batches) < 0.75 * len(stock.batches)) != bool(more)
    assert events[1].seen == events[0].seen
    assert ours.logged("num_input_tokens_seen") == stock.logged("num_input_tokens_seen")
    assert_same_training(ours, stock)


@pytest.mark.parametrize(
    ("layout", "budget", "passes"),
    # Padded rows take one pass more, where that spares them much padding.
    [("flatten", 4096, 3), ("regroup", 4096, 4), ("flatten", None, 7), ("flatten", 1, 27), ("regroup", 1, 27)],
)
def test_the_number_of_passes_follows_the_setting(both, layout, budget, passes):
    stock, ours, _ = both(settings={"tokens_per_pass": budget, "batching": layout}, max_steps=3)
    assert len(stock.batches) == 7
    assert len(ours.batches) == passes
    assert_same_training(ours, stock)


def test_a_sample_above_the_budget_gets_a_pass_of_its_own_and_is_whole(both, samples):
    data = samples(7, longest=12) + samples(1, shortest=300, longest=300)
    stock, ours, _ = both(settings={"tokens_per_pass": 128}, data=data, max_steps=1, **ONE_BY_EIGHT)
    assert [len(samples_in([batch])) for batch in ours.batches] == [1, 7]
    assert Counter(samples_in(ours.batches)) == Counter(samples_in(stock.batches))


def test_a_stream_that_ends_within_a_step(both, samples):
    stream = datasets.Dataset.from_list(samples()).to_iterable_dataset()
    stock, ours, _ = both(data=stream, max_steps=7, **ONE_BY_EIGHT)
    assert len(ours.batches) < len(stock.batches)
    assert_same_training(ours, stock)


def test_an_optimizer_that_steps_in_the_backward_pass_keeps_its_micro_batches(trainer, monkeypatch):
    class LayerWiseDummyOptimizer(torch.optim.SGD):
        """As transformers builds one for GaLore: each weight moves as soon as it has a gradient."""

    def update(weight):
        weight.data -= 0.05 * weight.grad
        weight.grad = None

    def train(settings):
        model = build_model()
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(update)
        record = trainer(model, options={"optimizers": (LayerWiseDummyOptimizer(model.parameters()), None)})
        attach(record.trainer, **settings)
        record.trainer.train()
        return record

    stock, ours = train({"enabled": False}), train({})
    assert ours.flattened
    assert_same_training(ours, stock)
    with pytest.raises(ConfigError, match=r"tokens_per_pass: 512.*within each backward pass"):
        train({"tokens_per_pass": 512})
    with pytest.raises(ConfigError, match="within each backward pass"):
        attach(trainer(optim="adalomo").trainer, tokens_per_pass=512)
    monkeypatch.setattr("smartpad_plugin.inspection.info.updates_in_backward", lambda _: False)
    monkeypatch.setattr("smartpad_plugin.models.hooks._is_the_users", lambda _: False)
    with pytest.raises(AssertionError, match="loss"):
        assert_same_training(train({}), stock)


@pytest.mark.parametrize("kind", [list, lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset()])
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("skip", [True, False])
def test_the_evaluation_loss_takes_fewer_passes_and_stays(trainer, samples, kind, size, skip):
    data = kind(samples(41, seed=1))
    stock, ours = (trainer(options={"eval_dataset": data}, per_device_eval_batch_size=size) for _ in range(2))
    attach(ours.trainer, tokens_per_pass=4096, skip_unlabelled=skip)
    assert ours.trainer.evaluate()["eval_loss"] == pytest.approx(stock.trainer.evaluate()["eval_loss"], rel=1e-6)
    ours.eval_batches.clear()  # Of the probe's passes.
    ours.trainer.evaluate()
    assert len(ours.eval_batches) == (4 if size == 1 else 3) < len(stock.eval_batches)


def test_a_prediction_step_of_the_users_gets_the_hosts_rows(trainer, samples):
    rows = []

    class Own(Trainer):
        def prediction_step(self, model, inputs, *args, **kwargs):
            rows.append(len(inputs["input_ids"]))
            return super().prediction_step(model, inputs, *args, **kwargs)

    plain, own = (
        trainer(cls=cls, options={"eval_dataset": samples(11)}, per_device_eval_batch_size=4) for cls in (Trainer, Own)
    )
    for record in (plain, own):
        attach(record.trainer)
        record.trainer.evaluate()
    assert rows == [len(batch["input_ids"]) for batch in own.eval_layer_batches] == [4, 4, 3]
    assert {len(batch["input_ids"]) for batch in plain.eval_layer_batches} == {1}


@pytest.mark.parametrize(("stage", "device", "merges"), [(2, "cpu", False), (2, "none", True), (3, "cpu", True)])
def test_only_zero_2_with_offloading_needs_one_pass_without_accumulation(trainer, monkeypatch, stage, device, merges):
    """accelerate's real plugin, without the engine, whose offloading needs a compiled optimizer."""
    own = trainer(gradient_accumulation_steps=1).trainer
    config = {"zero_optimization": {"stage": stage, "offload_optimizer": {"device": device}}}
    monkeypatch.setattr(type(own.accelerator.state), "deepspeed_plugin", DeepSpeedPlugin(hf_ds_config=config))
    own.is_deepspeed_enabled = True
    attach(own)
    assert attachment_of(own).strategy.uses("merge") == merges


@pytest.mark.parametrize(
    ("size", "unlabelled", "is_a_number"),
    [(1, {3, 4}, False), (1, {0}, False), (2, {10, 11}, False), (2, {3, 4}, True)],
)
@pytest.mark.parametrize("settings", [{}, {"tokens_per_pass": None}, {"batching": "regroup"}], ids=str)
def test_an_evaluation_batch_without_labels_is_no_loss_of_zero(
    trainer, samples, size, unlabelled, is_a_number, settings
):
    data = [
        {**row, "labels": [-100] * len(row["labels"])} if at in unlabelled else row
        for at, row in enumerate(samples(12))
    ]
    stock, ours = (trainer(per_device_eval_batch_size=size).trainer for _ in range(2))
    attach(ours, **settings)
    expected, found = (each.evaluate(data)["eval_loss"] for each in (stock, ours))
    assert math.isnan(expected) != is_a_number
    assert found == pytest.approx(expected, rel=1e-5, nan_ok=True)
