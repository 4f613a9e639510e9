"""Which layers keep their activations, and that the gradient stays the stock one."""

import json
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing, offload_wrapper
from torch.utils.checkpoint import checkpoint
from transformers import Trainer
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaMLP

from harness.compare import assert_same_training
from harness.models import build_model
from harness.small_gpu import count_layer_calls
from smartpad_plugin import attach, read_only
from smartpad_plugin.models.saving.layers import Layers
from smartpad_plugin.step.ladder import Saves

ROOMY = {"memory_limit": "1GB"}
CHECKPOINTED = {"gradient_checkpointing": True}
REENTRANT = {**CHECKPOINTED, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
ROUTED = partial(build_model, "mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.1)


@pytest.fixture
def twice(trainer):
    """Returns the stock run, smartpad's, and how often a layer ran for each pass of the last step."""

    def train(model=build_model, settings=ROOMY, **options):
        stock, ours = (trainer(model(), max_steps=3, **options) for _ in range(2))
        attach(ours.trainer, **settings)
        calls = count_layer_calls(ours.trainer)
        for record in (stock, ours):
            torch.manual_seed(1)
            record.trainer.train()
        return stock, ours, [step for step, _ in calls].count(2) / ours.steps.count(2) / 2

    return train


def lora():
    return get_peft_model(
        build_model(), LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    )


def wrapped(kind, wrap=None):
    """As FSDP's activation checkpointing does it, around whole layers or, in accelerate 1.11, around their parts."""
    model = build_model(use_cache=False)
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, kind))
    if wrap:
        apply_activation_checkpointing(model, wrap, lambda module: isinstance(module, LlamaMLP))
    return model


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, **_):
        output = model(**inputs, output_hidden_states=True)
        return output.loss + output.hidden_states[1].square().mean()


@pytest.mark.parametrize("options", [CHECKPOINTED, REENTRANT], ids=["plain", "reentrant"])
@pytest.mark.parametrize("model", [build_model, lora])
def test_with_room_each_token_is_computed_once(twice, said, tmp_path, model, options):
    stock, ours, runs = twice(model, **options)
    assert runs == 1
    assert_same_training(ours, stock)
    assert sum("keeps the activations of 2 of 2 layers" in line for line in said) == 1
    report = json.loads((tmp_path / "smartpad_report.json").read_text())
    assert report["recomputed_positions"] == ours.layer_lengths[0], "only the first pass, which is measured"
    layer = next(each for each in ours.trainer.model.modules() if isinstance(each, LlamaDecoderLayer))
    assert (layer.gradient_checkpointing, layer._gradient_checkpointing_func.func) == (True, checkpoint)


@pytest.mark.parametrize("settings", [{}, ROOMY | {"checkpointing": "host"}, ROOMY | {"batching": "host"}], ids=str)
def test_without_a_limit_or_as_set_the_host_decides(twice, said, tmp_path, settings):
    _, _, runs = twice(settings=settings, **CHECKPOINTED)
    assert runs == 2
    assert json.loads((tmp_path / "smartpad_report.json").read_text())["recomputed_share"] == 1
    assert any("`memory_limit` has no effect" in line for line in said) == ("batching" in settings)


def test_dropout_draws_the_same_masks(trainer):
    runs = [trainer(build_model(attention_dropout=0.2), **CHECKPOINTED) for _ in range(2)]
    calls = []
    for record, choice in zip(runs, ("auto", "host"), strict=True):
        attach(record.trainer, checkpointing=choice, tokens_per_pass=200, **ROOMY)
        calls.append(count_layer_calls(record.trainer))
        torch.manual_seed(1)
        record.trainer.train()
    assert len(calls[0]) < 0.6 * len(calls[1])
    assert torch.equal(runs[0].weights, runs[1].weights)


def test_the_wrappers_of_fsdp_are_covered(twice):
    stock, ours, runs = twice(partial(wrapped, LlamaDecoderLayer))
    assert runs == 1
    assert_same_training(ours, stock)
    assert (len(Layers(wrapped(LlamaMLP))), Layers(wrapped(LlamaMLP)).kind) == (2, "plain")


@pytest.mark.parametrize(
    ("model", "options"),
    [(build_model, {"cls": OwnLoss}), (ROUTED, {}), (build_model, {"neftune_noise_alpha": 5})],
    ids=["an unknown trainer", "a router's loss", "NEFTune"],
)
def test_it_also_acts_on_the_hosts_batches(twice, said, model, options):
    stock, ours, runs = twice(model, **CHECKPOINTED, **options)
    assert ours.lengths == stock.lengths
    assert runs == (2 if "neftune_noise_alpha" in options else 1)  # Its hook acts, and so stays in charge.
    assert_same_training(ours, stock)


@pytest.mark.parametrize(
    ("model", "options"), [(build_model, {"cls": OwnLoss}), (ROUTED, {})], ids=["unknown", "a router's"]
)
def test_a_loss_from_within_a_reentrant_checkpoint_keeps_its_gradient(twice, said, monkeypatch, model, options):
    stock, ours, runs = twice(model, **REENTRANT, **options)
    assert runs == 2
    assert any("reentrant checkpointing gives no gradient" in line for line in said)
    assert_same_training(ours, stock)
    if model is ROUTED:
        monkeypatch.setattr("smartpad_plugin.planning.step_rules._for_memory", lambda *_: iter(()))
        with pytest.raises(AssertionError, match=r"grad_norm|loss"):
            assert_same_training(twice(model, **REENTRANT)[1], stock)


def test_layers_that_reentrant_checkpointing_leaves_untrained_stay_so(twice, monkeypatch):
    """No input of theirs asks for a gradient."""

    def model():
        built = build_model()
        built.model.embed_tokens.requires_grad_(False)
        built.enable_input_require_grads = lambda: None
        return built

    stock, ours, _ = twice(model, **REENTRANT)
    assert_same_training(ours, stock)
    monkeypatch.setattr("smartpad_plugin.models.saving.layers._keep", lambda _, function, *args: function(*args))
    with pytest.raises(AssertionError, match=r"grad_norm|loss"):
        assert_same_training(twice(model, **REENTRANT)[1], stock)


def test_offloading_is_left_as_it_is_set(twice, said):
    def model():
        built = build_model()
        built._set_gradient_checkpointing(True, lambda *args: checkpoint(*args, use_reentrant=False))
        return built

    for each in (model, partial(wrapped, LlamaDecoderLayer, offload_wrapper)):
        assert Layers(each()).kind == "other"
    assert twice(model)[2] == 2
    assert any("checkpointing = host: the run offloads or checkpoints in a way of its own" in line for line in said)


def test_the_last_layers_are_kept_and_those_that_the_host_keeps_come_last():
    model, runs = build_model(num_hidden_layers=4).train(), []
    model.gradient_checkpointing_enable()
    model.model.layers[1].gradient_checkpointing = False
    for index, layer in enumerate(model.model.layers):
        layer.input_layernorm.register_forward_pre_hook(read_only(lambda *_, index=index: runs.append(index)))
    for count, again in [(0, [3, 2, 1, 0]), (1, [3, 2, 0]), (2, [2, 0]), (4, [])]:
        runs.clear()
        with Layers(model).saving(Saves(kept=count)):
            loss = model(torch.arange(9)[None], labels=torch.arange(9)[None]).loss
        loss.backward()
        assert runs[4:] == again
    assert [layer.gradient_checkpointing for layer in model.model.layers] == [True, False, True, True]
