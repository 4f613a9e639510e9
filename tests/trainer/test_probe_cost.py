"""What the probe costs, what it says, and on what it rehearses."""

import json
import re
import time

import pytest
import torch

from harness.compare import assert_same_training
from harness.models import build_model, changing
from harness.watch import in_probe
from smartpad_plugin import attach, read_only


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_it_makes_at_most_fifteen_forward_calls(trainer, said, kind, dtype):
    ours, calls = trainer(build_model(kind).to(dtype), max_steps=2), []
    ours.trainer.model.register_forward_pre_hook(read_only(lambda *_: calls.append(in_probe())))
    attach(ours.trainer)
    ours.trainer.train()
    assert not any(" = false" in line or " = null" in line for line in said)
    assert 10 < sum(calls) <= 15


def test_it_says_that_it_runs_and_its_time_is_not_the_runs(trainer, said, tmp_path, monkeypatch):
    """The clock stands in for a slow probe: each of its forward calls moves it on by an hour."""
    hours, clock, ours = [], time.perf_counter, trainer(max_steps=2)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * sum(hours))
    ours.trainer.model.register_forward_pre_hook(read_only(lambda *_: hours.append(in_probe())))
    attach(ours.trainer)
    ours.trainer.train()
    running, took = (line for line in said if re.search("the probe (is running|passed)", line))
    assert "is running" in running
    assert float(re.search(r"passed in (\S+) s", took)[1]) // 3600 == sum(hours) > 0
    assert json.loads((tmp_path / "smartpad_report.json").read_text())["seconds"] < 3600


def test_it_rehearses_on_the_runs_own_tokens(both, samples, blind):
    """A layer mixes gradients, but only at a token that the probe would not make up."""
    data = [
        {name: [*values, 1 if name == "attention_mask" else 2] for name, values in row.items()} for row in samples()
    ]

    def model():
        built, ids = build_model(), []
        embed = built.model.embed_tokens.forward
        built.model.embed_tokens.forward = lambda given: (ids.append(given), embed(given))[1]

        def mix(output):
            shared = 9 * output.mean(1, keepdim=True) * (ids[-1] == 2).any()
            return output + (shared - shared.detach())

        changing(built.model.layers[0].mlp, mix)
        return built

    options = {"settings": {"pad_to_multiple_of": 1}, "data": data, "max_steps": 2}
    stock, ours, line = both(model, **options)
    assert "host: in the probe, the gradient changed" in line
    assert_same_training(ours, stock)
    blind()
    with pytest.raises(AssertionError):
        assert_same_training(both(model, **options)[1], stock)


@pytest.mark.parametrize("target", ["models.runner.add_boundaries", "models.loss.output_layer.linear_loss"])
def test_an_error_of_smartpads_own_is_logged_as_that(both, monkeypatch, own_errors, said, target):
    monkeypatch.setattr(f"smartpad_plugin.{target}", None)
    stock, ours, _ = both(max_steps=2)
    assert "smartpad's own code" in own_errors[0]
    assert "Traceback" in own_errors[0]
    assert any("the probe failed (TypeError" in line for line in said)
    assert_same_training(ours, stock)
    own_errors.clear()


def test_an_error_of_the_models_is_not(both):
    def model():
        built = build_model()
        changing(built.model.norm, lambda output: output if output.shape[1] < 70 else 1 / 0)
        return built

    stock, ours, line = both(model, max_steps=2)
    assert "the probe failed (ZeroDivisionError" in line
    assert_same_training(ours, stock)
