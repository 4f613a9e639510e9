"""What shows only in training mode, in the gradient, in the trainer's own loss, or on long samples."""

import re
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM, Trainer

from harness.compare import assert_same_training
from harness.models import as_class, build_model, changing
from harness.shrink import tiny_model
from smartpad_plugin import ConfigError, Loss, attach, read_only

SHORT = {"max_steps": 2}


class CountsRowsInTraining(LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, labels=None, **options):
        output = super().forward(input_ids, attention_mask, labels=labels, **options)
        if self.training and labels is not None:
            output.loss = output.loss * len(input_ids)
        return output


def mixes_gradients():
    """The output is right. Its gradient is averaged over the row."""

    def mix(output):
        shared = output.mean(1, keepdim=True)
        return output + (shared - shared.detach())

    model = build_model()
    changing(model.model.layers[0].mlp, mix)
    return model


def mixes_past_64_tokens():
    def mix(output):
        return output + torch.nn.functional.pad(output, (0, 0, 64, 0))[:, : output.shape[1]]

    model = build_model()
    changing(model.model.layers[0].mlp, mix)
    return model


@pytest.mark.parametrize(
    ("model", "reason", "checks"),
    [
        (
            partial(as_class, CountsRowsInTraining),
            "host: in the probe, the model's loss",
            ["check_loss", "check_route", "check_flat"],
        ),
        (mixes_gradients, "host: in the probe, the gradient changed", []),
        (mixes_past_64_tokens, "regroup.*in the probe", ["check_flat"]),
    ],
)
def test_it_is_found_and_would_have_been_wrong(both, blind, vouch, model, reason, checks):
    stock, ours, line = both(model, **SHORT)
    assert re.search(reason, line)
    assert_same_training(ours, stock)
    blind(*checks)
    stock, ours, _ = both(model, **SHORT)
    with pytest.raises(AssertionError):
        assert_same_training(ours, stock)


class DividesByTheWidth(Trainer):
    def compute_loss(self, model, inputs, **options):
        return super().compute_loss(model, inputs, **options) / inputs["input_ids"].shape[1]


def test_a_loss_that_a_plugin_wrongly_vouches_for(both, blind, monkeypatch):
    monkeypatch.setattr("smartpad_plugin.inspection.loss.describe", lambda _: Loss("token"))
    settings = {"pad_to_multiple_of": 1}
    stock, ours, line = both(settings=settings, cls=DividesByTheWidth, **SHORT)
    assert "host: in the probe, the trainer's loss changed" in line
    assert_same_training(ours, stock)
    blind()
    stock, ours, _ = both(settings=settings, cls=DividesByTheWidth, **SHORT)
    with pytest.raises(AssertionError):
        assert_same_training(ours, stock)


def sees_ahead():
    model = build_model(attention="eager")
    model.config.is_causal = False
    return model


def test_attention_that_is_not_causal_keeps_its_rows(both, blind):
    stock, ours, line = both(sees_ahead, **SHORT)
    assert "regroup" in line
    assert "not causal" in line
    assert ours.padding < stock.padding
    assert_same_training(ours, stock)


def in_vocabulary(rows):
    return [{name: [min(each, 100 + each % 20) for each in values] for name, values in row.items()} for row in rows]


def doge(keep):
    config = tiny_model("doge").config
    config.keep_window_size = keep
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("keep", [20, 200])
def test_a_top_k_of_keys_is_decided_by_rule(both, samples, keep):
    data = in_vocabulary(samples(12, longest=keep + 40))
    stock, ours, line = both(partial(doge, keep), data=data, max_steps=1)
    assert "host: attention keeps the best keys by `keep_window_size`" in line
    assert ours.lengths == stock.lengths
    assert_same_training(ours, stock)


def test_the_max_length_of_attach_cuts_nothing_so_rope_may_still_scale(both, samples):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = partial(build_model, rope_parameters=rope, max_position_embeddings=256)
    stock, ours, line = both(model, {"max_length": 128}, data=samples(12, longest=400), max_steps=1)
    assert "host: dynamic RoPE" in line
    assert_same_training(ours, stock)


@pytest.mark.parametrize("model_type", ["roberta", "opt", "gpt2"])
def test_left_padding_gives_each_model_its_own_positions(both, tokenizer, samples, model_type):
    """RoBERTa counts from the one after its pad id, OPT from 2, and GPT-2 from 0."""
    tokenizer.pad_token_id = tiny_model(model_type).config.pad_token_id
    data = [{**row, "labels": [-100, *row["labels"][1:]]} for row in in_vocabulary(samples())]
    stock, ours, _ = both(partial(tiny_model, model_type), {"padding_side": "left"}, data=data, **SHORT)
    assert all(batch["attention_mask"][:, -1].all() for batch in ours.batches)
    assert ("position_ids" in ours.batches[0]) == (model_type != "roberta")
    assert_same_training(ours, stock)


def test_left_padding_that_no_positions_can_fix_stops(both):
    with pytest.raises(ConfigError, match=r"padding_side: left. would corrupt"):
        both(lambda: shifted_by_column(build_model()), {"padding_side": "left"})


def shifted_by_column(model):
    changing(model.model.embed_tokens, lambda out: out + torch.arange(out.shape[1])[:, None] / 50)
    return model


def test_what_training_mode_changes_in_a_model_is_put_back(trainer, said):
    def count(module, args, output):
        if module.training:
            module.calls += 1
            module.seen.add_(1)

    model = build_model()
    layer = model.model.layers[0]
    layer.calls = 0
    layer.register_buffer("seen", torch.zeros(()))
    layer.register_forward_hook(read_only(count))
    ours = trainer(model)
    attach(ours.trainer)
    ours.trainer.train()
    assert ours.flattened
    assert layer.calls == layer.seen == len(ours.batches)
