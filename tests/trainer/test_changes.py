"""The strategy follows a run that changes while it goes on."""

import json
from functools import partial

import peft
import pytest
import torch
from transformers import DataCollatorForSeq2Seq, TrainerCallback
from transformers.integrations import neftune
from transformers.trainer_pt_utils import LabelSmoother

from harness.compare import assert_same_training
from harness.models import build_model, changing
from smartpad_plugin import attach
from smartpad_plugin.inspection.changes import Changes
from smartpad_plugin.trainer.attachment import Attachment
from smartpad_plugin.trainer.steps import prober


def centre(output):
    return output - output.mean(1, keepdim=True)


def mlp(trainer):
    return trainer.model.model.layers[0].mlp


def add_hook(trainer):
    return mlp(trainer).register_forward_hook(lambda _, __, output: centre(output))


def add_neftune(trainer):
    embedding = trainer.model.get_input_embeddings()
    embedding.neftune_noise_alpha = 15
    embedding.register_forward_hook(neftune.neftune_post_forward_hook)


def add_router_loss(trainer):
    trainer.model.config.output_router_logits = True


def add_smoothing(trainer):
    trainer.label_smoother = LabelSmoother(0.2)


def weigh_by_width(trainer):
    stock = trainer.model.loss_function
    trainer.model.loss_function = lambda logits, *args, **options: (
        stock(logits, *args, **options) * 50 / logits.shape[1]
    )


def add_clipping(trainer):
    def clip(*_, **__):
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.1)

    trainer.add_callback(type("Clips", (TrainerCallback,), {"on_substep_end": clip}))


def clip_after_backward(trainer):
    backward, weights = trainer.accelerator.backward, list(trainer.model.parameters())
    trainer.accelerator.backward = lambda *args, **kw: (
        backward(*args, **kw),
        torch.nn.utils.clip_grad_norm_(weights, 0.1),
    )


def average_each_micro_batch(trainer):
    trainer.model_accepts_loss_kwargs = False


def at_step(trainer, actions, event="on_step_begin"):
    def act(_, args, state, control, **__):
        actions.get(state.global_step, lambda _: None)(trainer)

    trainer.add_callback(type("Acts", (TrainerCallback,), {event: act}))


MIXTRAL = partial(build_model, "mixtral", num_local_experts=4, router_aux_loss_coef=0.5)
CHANGES = [add_hook, add_neftune, add_router_loss, add_smoothing, weigh_by_width, add_clipping]
CHANGES += [clip_after_backward, average_each_micro_batch]


@pytest.fixture
def pair(trainer, tokenizer):
    """Trains stock and with smartpad. The host pads to 5, which no multiple of smartpad's gives."""

    def run(prepare, model=build_model, **arguments):
        records = []
        for active in (False, True):
            collator = {"data_collator": DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=5)}
            records.append(trainer(model(), options=collator, **arguments))
            if active:
                attach(records[-1].trainer)
            prepare(records[-1].trainer)
            records[-1].trainer.train()
        return records

    return run


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("when", ["between two calls", "in a step"])
def test_a_change_is_followed(pair, change, when, monkeypatch):
    def prepare(trainer):
        if when == "in a step":
            at_step(trainer, {1: change})
        else:
            trainer.train()
            change(trainer)

    model = MIXTRAL if change is add_router_loss else build_model
    stock, ours = pair(prepare, model, max_steps=3)
    assert "position_ids" in ours.batches[0]
    assert_same_training(ours, stock)
    if when == "in a step":
        noticed = Changes.noticed
        monkeypatch.setattr(
            Changes,
            "noticed",
            lambda own, trainer, *rest: not trainer.state.global_step and noticed(own, trainer, *rest),
        )
        with pytest.raises((AssertionError, RuntimeError, TypeError)):
            assert_same_training(pair(prepare, model, max_steps=3)[1], stock)


def test_a_layer_that_is_changed_between_two_calls_is_probed_again(pair):
    stock, ours = pair(lambda trainer: (trainer.train(), changing(mlp(trainer), centre)), max_steps=2)
    assert ours.lengths[-6:] == stock.lengths[-6:]
    assert_same_training(ours, stock)


def test_the_gain_comes_back_without_another_probe(pair, monkeypatch):
    probes, probe_passes = [], prober.probe_passes
    monkeypatch.setattr(prober, "probe_passes", lambda *args: (probes.append(1), probe_passes(*args))[1])
    handles = []
    actions = {1: lambda trainer: handles.append(add_hook(trainer)), 2: lambda _: handles.pop().remove()}
    stock, ours = pair(lambda trainer: at_step(trainer, actions))
    flat = {step for step, batch in zip(ours.steps, ours.batches, strict=True) if "position_ids" in batch}
    assert flat == {0, 2, 3}
    assert len(probes) == 1
    assert_same_training(ours, stock)


def with_two_adapters():
    lora = partial(peft.LoraConfig, task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build_model(), lora(modules_to_save=["lm_head"]))
    model.add_adapter("plain", lora())
    model.add_adapter("other head", lora(modules_to_save=["lm_head"]))
    model.base_model.model.lm_head.modules_to_save["other head"].weight.data *= 2
    return model


@pytest.mark.parametrize("adapter", ["plain", "other head"])
def test_another_adapter_keeps_the_gain(pair, adapter):
    def switch(trainer):
        trainer.model.set_adapter(adapter)
        trainer.optimizer.param_groups[0]["params"] = [
            each for each in trainer.model.parameters() if each.requires_grad
        ]

    stock, ours = pair(lambda trainer: at_step(trainer, {2: switch}), with_two_adapters)
    assert all("position_ids" in batch for batch in ours.batches)
    assert_same_training(ours, stock)


def test_an_evaluation_without_the_adapter(pair, samples):
    losses = []
    for record in pair(lambda _: None, with_two_adapters):
        with record.trainer.model.disable_adapter():
            losses.append(record.trainer.evaluate(samples(9))["eval_loss"])
    assert "position_ids" in record.eval_batches[0]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


@pytest.mark.parametrize("settings", [{}, {"batching": "flatten"}])
@pytest.mark.parametrize("odd_step", [0, 1])
def test_an_odd_batch_keeps_the_hosts_layout_for_its_own_step(trainer, samples, tmp_path, settings, odd_step):
    data = samples(36, shortest=5)
    data[12 * odd_step]["attention_mask"][1] = 0
    stock, ours = (trainer(data=data, max_steps=3) for _ in range(2))
    attach(ours.trainer, **settings)
    for record in (stock, ours):
        record.trainer._get_train_sampler = lambda *_: range(len(data))
        record.trainer.train()
    assert {step for step, batch in zip(ours.steps, ours.batches, strict=True) if "position_ids" not in batch} == {
        odd_step
    }
    assert json.loads((tmp_path / "smartpad_report.json").read_text())["batching"] == "flatten"
    assert_same_training(ours, stock)


def test_a_run_that_does_not_change_is_not_decided_again(trainer, monkeypatch):
    calls, inspect, scan = [], Attachment.inspect, Changes.scan
    ours = trainer(max_steps=6, gradient_checkpointing=True).trainer
    monkeypatch.setattr(Attachment, "inspect", lambda *args: (calls.append(ours.state.global_step), inspect(*args))[1])
    monkeypatch.setattr(Changes, "scan", lambda *args: (calls.append(ours.state.global_step), scan(*args))[1])
    attach(ours)
    ours.train()
    assert set(calls) == {0}
