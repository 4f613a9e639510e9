"""A plugin teaches smartpad a model family."""

import subprocess
import venv
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from harness.compare import assert_same_training
from harness.models import build_model
from harness.sweep import Outcome, try_type
from smartpad_plugin import ModelSupport, hookimpl
from smartpad_plugin.plugins import create_manager

HYBRID = partial(build_model, "lfm2", layer_types=["conv", "full_attention"])
LAYERS = frozenset({"conv", "full_attention"})


@pytest.fixture
def teach(monkeypatch, reference_kernels):
    def register(support):
        class Family:
            @hookimpl
            def smartpad_model_support(self, model):
                return support

        manager = create_manager()
        manager.register(Family())
        monkeypatch.setattr("smartpad_plugin.trainer.attach.create_manager", lambda: manager)

    return register


@contextmanager
def convolving_by_sequence(model, lengths):
    def by_sequence(forward, hidden_states, **_):
        return torch.cat([forward(part) for part in hidden_states.split(list(lengths), dim=1)], dim=1)

    with ExitStack() as stack:
        for layer in model.model.layers:
            if mixer := getattr(layer, "conv", None):
                stack.enter_context(mock.patch.object(mixer, "forward", partial(by_sequence, mixer.forward)))
        yield


def test_with_boundaries_a_hybrid_is_flattened(both, teach):
    teach(ModelSupport(LAYERS, convolving_by_sequence))
    stock, ours, _ = both(HYBRID)
    assert ours.flattened
    assert_same_training(ours, stock)


def test_boundaries_that_do_nothing_are_found_out(both, teach):
    teach(ModelSupport(LAYERS, lambda model, lengths: ExitStack()))
    stock, ours, line = both(HYBRID)
    assert "changed its neighbour's output" in line
    assert_same_training(ours, stock)


@pytest.mark.parametrize("fields", [(), ("token_type_ids",)])
def test_a_token_field_moves_with_its_sample(both, teach, samples, fields):
    teach(ModelSupport(token_fields=fields))
    data = [{**row, "token_type_ids": [token % 2 for token in row["input_ids"]]} for row in samples()]
    stock, ours, _ = both(partial(build_model, "gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0), data=data)
    assert ours.flattened == bool(fields)
    assert_same_training(ours, stock)


@pytest.mark.slow
def test_the_family_that_the_docs_add_is_flattened_once_it_is_installed(tmp_path, monkeypatch, reference_kernels):
    assert try_type("olmo_hybrid").kind == "regroup"
    venv.create(tmp_path / "pip", with_pip=True, symlinks=True)
    package = Path(__file__).parents[2] / "docs" / "example_family"
    subprocess.run([tmp_path / "pip" / "bin" / "pip", "install", "--target", tmp_path / "site", package], check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert try_type("olmo_hybrid") == Outcome("flatten")
