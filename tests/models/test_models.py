"""Every causal type in transformers learns the same with smartpad. Only the most used run without SMARTPAD_SWEEP=1."""

import gc
import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

from harness.shrink import CAUSAL_TYPES, tiny_model
from harness.sweep import differences, train, try_type, unmet_layout
from harness.sweep_page import page

SWEEP = os.environ.get("SMARTPAD_SWEEP") == "1"
FLOOR = 165
MOST_USED = {
    "deepseek_v3": "flatten",
    "gemma": "flatten",
    "gemma2": "flatten",
    "gemma3_text": "flatten",
    "gemma4_text": "flatten",
    "glm4": "flatten",
    "gpt2": "flatten",
    "gpt_oss": "flatten",
    "granite": "flatten",
    "lfm2": "flatten",
    "llama": "flatten",
    "llama4_text": "regroup",
    "mistral": "flatten",
    "mixtral": "flatten",
    "olmo2": "flatten",
    "phi3": "flatten",
    "qwen2": "flatten",
    "qwen3": "flatten",
    "qwen3_5_text": "flatten",
    "qwen3_moe": "flatten",
}

pytestmark = pytest.mark.usefixtures("reference_kernels")
outcome_of = cache(try_type)


@pytest.fixture(autouse=True)
def quick_garbage_collection():
    """Each `train()` collects garbage, and would spend most of a test on walking the modules that are loaded."""
    gc.collect()
    gc.freeze()


@pytest.mark.parametrize("model_type", CAUSAL_TYPES if SWEEP else MOST_USED)
def test_same_training(model_type):
    outcome = outcome_of(model_type)
    assert not outcome.faults, "\n".join(outcome.faults)
    if model_type in MOST_USED:
        assert outcome.kind == MOST_USED[model_type], outcome.reason


def test_the_comparison_catches_a_leak(lose_boundaries):
    lose_boundaries(unnoticed=True)
    assert any("gives flatten, and the update is off" in fault for fault in try_type("llama").faults)


def test_the_comparison_catches_nan_and_a_layout_without_effect():
    stock = train(tiny_model("llama"))
    assert not [*differences(stock, stock), *unmet_layout("host", stock, stock)]
    assert list(differences(replace(stock, update=stock.update * torch.nan), stock))
    assert list(unmet_layout("flatten", stock, stock))
    assert list(unmet_layout("regroup", stock, stock))


def test_the_page_names_each_type_once():
    text = page({model_type: outcome_of(model_type) for model_type in MOST_USED})
    assert [text.count(f"`{model_type}`") for model_type in MOST_USED] == [1] * len(MOST_USED)


@pytest.mark.sweep
def test_enough_types_train():
    """Asks for every type itself, so that a selection of tests cannot write a part of the page."""
    outcomes = {model_type: outcome_of(model_type) for model_type in CAUSAL_TYPES}
    untested = {model_type: outcome.reason for model_type, outcome in outcomes.items() if not outcome.trains}
    assert len(outcomes) - len(untested) >= FLOOR, untested
    if path := os.environ.get("SMARTPAD_MODELS_PAGE"):
        Path(path).write_text(page(outcomes))
