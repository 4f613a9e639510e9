"""The gain that `smartpad plan --data` estimates, and the verdict that follows from it."""

from dataclasses import replace

import numpy as np
import pytest

from smartpad_axolotl.keys import read_facts
from smartpad_plugin import RunFacts, Settings, make_plan
from smartpad_plugin.config.facts import Tuning
from smartpad_plugin.config.model import shape_from_config
from smartpad_plugin.config.trainer import Expected, ModelInfo, TrainerInfo
from smartpad_plugin.estimate.data import Data
from smartpad_plugin.estimate.expect import expected_strategy, with_expectations
from smartpad_plugin.estimate.forecast import forecast
from smartpad_plugin.planning.verdict import verdict

CONFIG = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
# Multiplications in one forward pass: of a position in the layers, of a score, and of a position's logits.
LAYERS, SCORE, LOGITS = 2 * 64 * (4 * 64 + 3 * 128), 2 * 2 * 64, 64 * 1000
CHECKPOINTED = Expected(model=ModelInfo(checkpointing="plain"))


def planned(lengths, labelled=1.0, settings=None, **facts):
    model = shape_from_config({**CONFIG, "vocab_size": 1000}, "")
    facts = RunFacts(**{"model": model, "max_length": 256, "tuning": Tuning(adapter=True), **facts})
    settings, lengths = Settings(**settings or {}), np.array(lengths)[:, None]
    strategy, plan = expected_strategy(facts, settings), make_plan(facts, settings)
    figures, saved = forecast(Data(lengths, lengths, 0, labels=int(labelled * lengths.sum())), facts, strategy, plan)
    plan = with_expectations(plan, facts, strategy)
    return {**figures, "verdict": verdict(strategy, facts, plan, saved), "multiple": plan.pad_to_multiple_of}


def test_layers_attention_recomputation_and_logits_by_hand():
    found = planned([128, 32], 0.5, micro_batch=2, expected=CHECKPOINTED)
    stock = 256 * LAYERS * 3 + 128**2 * SCORE * 4.5 + 256 * LOGITS * 2
    scores = (128**2 + 32**2) / 2
    assert found["estimated_speedup"] == pytest.approx(stock / (160 * LAYERS * 3 + scores * SCORE * 4.5 + 160 * LOGITS))
    with_room = stock / (160 * LAYERS * 2 + scores * SCORE * 3.5 + 160 * LOGITS)
    assert found["estimated_speedup_with_room"] == pytest.approx(with_room)
    limited = planned([128, 32], 0.5, {"memory_limit": "1GB"}, micro_batch=2, expected=CHECKPOINTED)
    assert (limited["estimated_speedup"], limited["estimated_speedup_with_room"]) == (pytest.approx(with_room), None)


def test_what_the_hosts_kernels_already_leave_out_is_no_gain():
    tuning = Tuning(adapter=True, skips_masked=True, skips_unlabelled=True)
    assert planned([128] * 4, 0.2, tuning=tuning)["estimated_speedup"] == pytest.approx(1)
    assert planned([128] * 4, 0.2, tuning=replace(tuning, skips_unlabelled=False))["estimated_speedup"] > 1.2


def test_a_few_padded_positions_in_long_rows_are_no_gain():
    assert planned([250, 245, 251, 255])["estimated_speedup"] < 1.03


def test_the_verdict_names_only_what_the_figures_show():
    even = planned([256] * 16, accumulation=8)
    assert even["estimated_speedup"] == pytest.approx(1)
    assert even["verdict"].startswith("smartpad will not make this run faster")
    assert "passes in place of" not in even["saving"]
    uneven = planned([256, *[32] * 15], 0.5, accumulation=8)
    assert uneven["verdict"].endswith("in fewer passes, and makes logits only where there is a label.")
    assert "passes in place of 8.0" in uneven["saving"]


@pytest.mark.parametrize(
    "facts",
    [
        {"expected": Expected(trainer=TrainerInfo(router_loss=True))},
        {"batch_effect": "`neftune_noise_alpha`", "micro_batch": 4},
        {"stage": "kto"},
    ],
)
def test_a_run_that_saves_nothing_is_promised_nothing(facts):
    found = planned(np.random.default_rng(0).integers(100, 256, 64), accumulation=4, **facts)
    assert found["estimated_speedup"] <= 1.001
    assert "will not make this run faster" in found["verdict"]
    assert found["multiple"] == (8 if "stage" in facts else 1)


@pytest.mark.parametrize(
    ("changed", "window", "has_mask"),
    [({}, None, False), ({"bf16": False}, None, True), ({"sdpa_varlen": False}, None, True), ({}, 4096, True)],
)
def test_stock_axolotl_is_not_charged_for_a_mask_that_its_packs_lack_on_a_gpu(model_folder, changed, window, has_mask):
    model = model_folder(num_attention_heads=32, sliding_window=window)
    config = {"base_model": model, "sample_packing": True, "attn_implementation": "sdpa", **changed}
    assert read_facts(config, {}).tuning.skips_masked != has_mask
