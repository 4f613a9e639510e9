import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from transformers import (
    DataCollatorWithFlattening,
    LlamaForCausalLM,
    Qwen2AudioConfig,
    Qwen2AudioForConditionalGeneration,
    Trainer,
)

from harness.compare import assert_same_training, samples_in
from harness.models import TINY, as_class, build_model, changing
from smartpad_plugin import ConfigError, Loss, attach
from smartpad_plugin.probe import model_checks as probe


def first_step(record, **settings):
    attach(record.trainer, **settings)
    return record.trainer.get_batch_samples(iter(record.trainer.get_train_dataloader()), 3, "cpu")[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("model_type", "shape"), [("llama", {}), ("mixtral", {"num_local_experts": 4})])
def test_a_leak_is_found_and_its_absence_too(trainer, said, lose_boundaries, dtype, model_type, shape):
    def model():
        return build_model(model_type, initializer_range=0.02, **shape).to(dtype)

    first_step(trainer(model()))
    assert "batching = flatten" in said[-1]
    lose_boundaries()
    first_step(trainer(model()))
    assert "batching = regroup" in said[-1]
    assert "changed its neighbour's output" in said[-1]
    assert any(line.startswith("INFO smartpad: the probe took") and "neighbour's output" in line for line in said)
    with pytest.raises(ConfigError, match="neighbour"):
        first_step(trainer(model()), batching="flatten")


def test_a_leak_smaller_than_bf16_tolerances_is_found(trainer, said):
    def leak(output):
        return output + 0.01 * torch.nn.functional.pad(output, (0, 0, 1, -1))

    model = build_model().to(torch.bfloat16)
    changing(model.model.layers[0].mlp, leak)
    first_step(trainer(model))
    assert "changed its neighbour's output" in said[-1]


def test_the_probe_leaves_no_trace(trainer, said):
    model = build_model(attention_dropout=0.5).train()
    model.model.layers[1].eval()
    changing(model.model.norm, lambda out: out + 0 * random.random() * np.random.rand() * torch.rand(1))
    record = trainer(model)
    attach(record.trainer)
    batches = iter(list(record.trainer.get_train_dataloader()))

    def state():
        modes = [module.training for module in model.modules()]
        generators = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        return record.weights.tolist(), torch.get_rng_state().tolist(), generators, modes

    before = state()
    record.trainer.get_batch_samples(batches, 3, "cpu")
    assert "batching = flatten" in said[-1]
    assert state() == before
    assert all(weight.grad is None for weight in model.parameters())


@dataclass
class Baseline:
    count: int = 0


def test_the_probe_leaves_a_running_mean_of_the_trainers_alone(trainer, said, monkeypatch):
    """LLaMA-Factory's BCO keeps one in such an object."""
    record, compute_loss, calls = trainer(), Trainer.compute_loss, []

    def counting(trainer, *args, **kwargs):
        trainer.baseline.count += 1
        calls.append(1)
        return compute_loss(trainer, *args, **kwargs)

    monkeypatch.setattr(Trainer, "compute_loss", counting)
    monkeypatch.setattr("smartpad_plugin.inspection.loss.describe", lambda _: Loss("token"))
    record.trainer.baseline = Baseline()
    attach(record.trainer)
    record.trainer.train()
    assert record.flattened
    assert len(calls) > record.trainer.baseline.count == len(record.batches)


class MeanOverSamples(LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, labels=None, **options):
        output = super().forward(input_ids, attention_mask, **options)
        if labels is None:
            return output
        losses = torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, labels[:, 1:], reduction="none")
        return type(output)((losses.sum(1) / (labels[:, 1:] != -100).sum(1)).mean(), output.logits)


class IgnoresTheCount(LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, labels=None, num_items_in_batch=None, **options):
        return super().forward(input_ids, attention_mask, labels=labels, **options)


def test_a_model_with_a_loss_of_its_own_is_declined(both, vouch):
    stock, ours, line = both(partial(as_class, MeanOverSamples))
    assert "host: in the probe, the model's loss" in line
    assert_same_training(ours, stock)


@pytest.mark.parametrize("layout", ["flatten", "regroup"])
@pytest.mark.parametrize("skip", [True, False])
def test_under_a_mean_for_each_micro_batch_samples_move_with_their_weight(
    both, monkeypatch, blind, vouch, layout, skip
):
    settings = {"batching": layout, "skip_unlabelled": skip}
    stock, ours, _ = both(partial(as_class, IgnoresTheCount), settings)
    assert samples_in(ours.batches) != samples_in(stock.batches)
    assert_same_training(ours, stock)

    monkeypatch.setattr("smartpad_plugin.probe.model_checks.ModelChecks._reduction", lambda *_: "sum")
    blind()
    stock, ours, _ = both(partial(as_class, IgnoresTheCount), settings)
    with pytest.raises(AssertionError):
        assert_same_training(ours, stock)


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, **options):
        return model(**inputs).logits.pow(2).mean()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"cls": OwnLoss}, "OwnLoss has its own `compute_loss`"),
        ({"options": {"compute_loss_func": lambda output, labels, **_: output.logits.mean()}}, "custom loss"),
        ({"neftune_noise_alpha": 5}, "NEFTune"),
    ],
)
def test_losses_that_a_probe_cannot_see(both, trainer, options, reason):
    stock, ours, line = both(**options)
    assert "batching = host" in line
    assert reason in line
    assert ours.lengths == stock.lengths
    assert_same_training(ours, stock)
    with pytest.raises(ConfigError, match=reason):
        attach(trainer(**options).trainer, batching="regroup")


def test_a_loss_replaced_after_attaching_is_noticed(trainer, said):
    ours = trainer()
    attach(ours.trainer)
    ours.trainer.compute_loss = lambda model, inputs, **_: model(**inputs).logits.mean()
    ours.trainer.train()
    assert not ours.flattened
    assert any("`compute_loss` was replaced" in line for line in said)


@pytest.mark.parametrize("same_first_token", [True, False], ids=["as it is", "the control"])
def test_experts_that_round_by_their_load_are_flattened(trainer, monkeypatch, said, same_first_token):
    """Such kernels need a GPU. Here the last bits of the experts' output follow every expert's number of tokens."""
    model, samples = build_model("mixtral", num_local_experts=8, num_hidden_layers=1), probe.probe_samples
    block = model.model.layers[0].mlp
    forward = block.forward

    def by_load(states):
        chosen = (states.flatten(0, 1) @ block.gate.weight.T).topk(2).indices
        loads = chosen.flatten().bincount(minlength=8)
        rounding = 1 + hash(tuple(loads.tolist())) % 97 / 8000
        output = forward(states)
        return (output[0] * rounding, *output[1:]) if isinstance(output, tuple) else output * rounding

    def with_another_first_token(*args):
        made = samples(*args)
        made.tokens["input_ids"][made.starts[2]] += 1
        return made

    block.forward = by_load
    if not same_first_token:
        monkeypatch.setattr("smartpad_plugin.probe.probe.probe_samples", with_another_first_token)
    ours = trainer(model, bf16=True, max_steps=1)
    attach(ours.trainer)
    ours.trainer.train()
    assert ours.flattened == same_first_token


def test_a_vouched_loss_that_depends_on_the_position_is_found(both, vouch):
    def model():
        built = build_model()
        stock = built.loss_function
        built.loss_function = lambda logits, labels, **options: stock(logits[:, :24].clone(), labels[:, :24], **options)
        return built

    stock, ours, line = both(model, max_steps=2)
    assert "not the plain next-token loss" in line
    assert_same_training(ours, stock)


def test_a_model_whose_loss_indexes_the_logits_by_the_mask_gets_all_of_them(both, said):
    def model():
        audio = {"d_model": 8, "encoder_layers": 1, "encoder_attention_heads": 1, "encoder_ffn_dim": 8}
        text = {"model_type": "qwen2", "vocab_size": 384, **TINY}
        torch.manual_seed(0)
        return Qwen2AudioForConditionalGeneration(Qwen2AudioConfig(audio_config=audio, text_config=text))

    stock, ours, _ = both(model, max_steps=2)
    assert not any("no further padding" in line for line in said)
    assert_same_training(ours, stock)


def with_atomics(model, leak=0.0):
    """Kernels that add with atomics need a GPU. Here a few outputs of each MLP round the other way in each call."""
    generator = torch.Generator().manual_seed(0)

    def blur(output):
        flips = torch.rand(output.shape, generator=generator) < 0.02
        leaked = leak * torch.nn.functional.pad(output, (0, 0, 1, -1))
        return output + flips * output * torch.finfo(output.dtype).eps + leaked

    for layer in model.model.layers:
        changing(layer.mlp, blur)
    return model


NOISY = pytest.mark.parametrize(
    ("kind", "dtype"), [("llama", torch.float32), ("llama", torch.bfloat16), ("mixtral", torch.bfloat16)]
)


@NOISY
@pytest.mark.parametrize("packed", [False, True])
def test_kernels_that_add_with_atomics_are_no_leak(trainer, prompted, said, kind, dtype, packed):
    options = {"data_collator": DataCollatorWithFlattening()} if packed else {}
    ours = trainer(with_atomics(build_model(kind).to(dtype)), prompted(), options=options, max_steps=1)
    attach(ours.trainer)
    ours.trainer.train()
    assert ours.flattened
    assert ours.logged("shared_token_share")[0] > 0.15
    assert not any("attend to each other" in line for line in said)


@NOISY
@pytest.mark.parametrize("leak", [0.1, None], ids=["into one token", "through attention"])
def test_a_leak_is_found_beside_that_noise(trainer, said, lose_boundaries, kind, dtype, leak):
    if leak is None:
        lose_boundaries()
    first_step(trainer(with_atomics(build_model(kind).to(dtype), leak or 0.0)))
    assert "changed its neighbour's output" in said[-1]
