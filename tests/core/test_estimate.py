"""The gain that `smartpad plan --data` estimates, and the verdict that follows from it."""

from dataclasses import replace

import numpy as np
import pytest

from smartpad_axolotl.keys import read_facts
from smartpad_plugin import RunFacts, Settings, make_plan
from smartpad_plugin.config.model import shape_from_config
from smartpad_plugin.config.trainer import Expected, ModelInfo, TrainerInfo
from smartpad_plugin.config.tuning import Adapter, Tuning
from smartpad_plugin.estimate.data import Data
from smartpad_plugin.estimate.expect import expected_strategy, with_expectations
from smartpad_plugin.estimate.forecast import forecast
from smartpad_plugin.estimate.gains import Gains
from smartpad_plugin.planning.verdict import verdict

CONFIG = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
# Multiplications in one forward pass: of a position in the layers, of a score, and of a position's logits.
LAYERS, SCORE, LOGITS = 2 * 64 * (4 * 64 + 3 * 128), 2 * 2 * 64, 64 * 1000
CHECKPOINTED = Expected(model=ModelInfo(checkpointing="plain"))


def planned(lengths, labelled=1.0, settings=None, **facts):
    model = shape_from_config({**CONFIG, "vocab_size": 1000}, "")
    facts = RunFacts(**{"model": model, "max_length": 256, "tuning": Tuning(Adapter()), **facts})
    settings, lengths = Settings(**settings or {}), np.array(lengths)[:, None]
    strategy, plan = expected_strategy(facts, settings), make_plan(facts, settings)
    data = Data(lengths, lengths, 0, labels=int(labelled * lengths.sum()))
    figures, saved = forecast(Gains(data, facts, strategy, plan), 80 * 2**30)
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
    tuning = Tuning(Adapter(), skips_masked=True, skips_unlabelled=True)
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


def with_ids(rows, settings=None):
    facts = RunFacts(model=shape_from_config({**CONFIG, "vocab_size": 1000}, ""), max_length=4096, accumulation=4)
    settings, lengths = Settings(**settings or {}), np.array([[len(row)] for row in rows])
    data = Data(lengths, lengths, 0, np.concatenate(rows, dtype=np.int32), lengths.cumsum()[:, None] - lengths)
    return forecast(Gains(data, facts, expected_strategy(facts, settings), make_plan(facts, settings)), 2**36).figures


def test_repeats_within_steps_and_over_the_set_and_what_grouping_gains():
    """Each of 16 starts is in four samples, which are in different steps."""
    found = with_ids([[start] * 192 + [100 + turn] * 64 for turn in range(4) for start in range(16)])
    assert (found["steps"], found["real_tokens"]) == (16, 64 * 256)
    repeats = found["repeats"]
    assert (repeats["within_steps"], repeats["over_the_set"]) == (0, 9 / 16)
    assert repeats["group_by_prefix"]["shared_token_share"] == 9 / 16
    assert 1.3 < repeats["group_by_prefix"]["estimated_speedup"] < 16 / 7
    assert with_ids([[start] * 64 for start in range(64)])["repeats"]["group_by_prefix"] is None


def test_under_a_limit_passes_grow_and_share_as_in_training():
    rows = [[1] * 1000 + [2 + sample] * 50 for sample in range(16)]
    shared = [
        next(row for row in with_ids(rows, settings)["layouts"] if row["layout"] == "flatten")["shared_token_share"]
        for settings in ({}, {"memory_limit": "1GB"})
    ]
    assert shared == [0, pytest.approx(3000 / 4200)]
