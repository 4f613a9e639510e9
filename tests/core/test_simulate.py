import numpy as np
import pytest

from smartpad_plugin import Loss, RunFacts, Settings, Sharding, make_plan
from smartpad_plugin.config.trainer import Expected
from smartpad_plugin.estimate.data import Data, load_data, save_data
from smartpad_plugin.estimate.epoch import Sizing
from smartpad_plugin.estimate.expect import expected_strategy
from smartpad_plugin.estimate.simulate import Layouts, histogram
from smartpad_plugin.trial.driver import Tokenised


def simulate(data, facts, settings, plan):
    return [layout.outcome for layout in Layouts(data, facts, expected_strategy(facts, settings), plan).all(Sizing())]


def outcomes(lengths, settings=None, whole=None, **facts):
    facts = RunFacts(**{"micro_batch": 2, "accumulation": 2, "max_length": 64, "host_multiple": 64, **facts})
    settings, lengths = Settings(**settings or {}), np.array(lengths).reshape(len(lengths), -1)
    whole = lengths if whole is None else np.array(whole)[:, None]
    data = Data(lengths, whole, int(whole.sum() - lengths.sum()))
    return {each.layout: each for each in simulate(data, facts, settings, make_plan(facts, settings))}


def test_one_step_by_hand():
    found = outcomes([60, 4, 8, 56])
    positions = {name: round(128 / (1 - each.padding_share)) for name, each in found.items()}
    assert positions == {
        "stock": 256,
        "host": 240,
        "regroup": 144,
        "flatten": 128,
        "group_by_length": 144,
        "packing": 128,
    }
    assert [each.largest_micro_batch for each in found.values()] == [128] * 6
    assert outcomes([60, 4, 8, 56], {"tokens_per_pass": None})["flatten"].largest_micro_batch == 64
    assert [name for name, each in found.items() if not each.same_loss_curve] == ["group_by_length", "packing"]


def test_splitting_cuts_nothing():
    found = outcomes([64, 10], {"packing_strategy": "bfd_split"}, whole=[100, 10])
    assert (found["host"].cut_tokens, found["packing"].cut_tokens) == (36, 0)


def test_pairs_are_not_packed_and_kto_keeps_no_curve():
    assert "packing" not in outcomes([[9, 30], [5, 6]], stage="dpo")
    assert not outcomes([9, 30], stage="kto")["flatten"].same_loss_curve


def test_rows_that_change_the_training_come_last():
    expected = Expected(Loss("token", "it couples the samples of a micro-batch"))
    kept = {name: outcome.same_loss_curve for name, outcome in outcomes([9, 30], expected=expected).items()}
    assert (kept["flatten"], kept["regroup"]) == (True, False)
    assert list(kept.values()) == sorted(kept.values(), reverse=True)


def test_a_cluster_and_a_set_too_large_to_lay_out_whole():
    found = outcomes(np.random.default_rng(0).integers(1, 65, 150_001), world_size=8, accumulation=16)
    assert found["host"].samples_per_step == 256 < found["packing"].samples_per_step
    assert found["flatten"].padding_share < found["regroup"].padding_share < found["host"].padding_share


def test_the_histogram():
    assert histogram(np.array([[1], [16], [17], [40]]), bins=3) == [(1, 16, 2), (17, 32, 1), (33, 48, 1)]


def flattened(rows, folder, settings=None, stage="sft", ids=None):
    lengths = np.array([len(row) for row in rows]).reshape(-1, 1 if stage == "sft" else 2)
    save_data(
        folder,
        Tokenised(lengths, ids=iter(rows if ids is None else ids)),
        np.arange(len(lengths))[::-1],
        Tokenised(lengths),
    )
    facts, settings = RunFacts(stage=stage, micro_batch=2, max_length=512), Settings(**settings or {})
    found = simulate(load_data(folder, 0), facts, settings, make_plan(facts, settings))
    assert [each.layout for each in found if each.shared_token_share] in ([], ["flatten"], ["flatten", "packing"])
    return next(each for each in found if each.layout == "flatten")


PROMPTED = [[first] * 96 + [first + rest] * rest for first in (1, 1000) for rest in (16, 48)]


@pytest.mark.parametrize("stage", ["sft", "dpo", "rm"])
def test_shared_tokens_by_hand(tmp_path, stage):
    found = flattened(PROMPTED, tmp_path, stage=stage)
    assert (found.shared_token_share, found.padding_share) == (2 * 96 / 512, 0)
    assert found.positions_per_step / found.tokens_per_step == (512 - 2 * 96) / 512
    assert flattened(PROMPTED, tmp_path, {"share_prefixes": False}, stage).shared_token_share == 0


def test_a_driver_that_gives_no_ids_gets_no_shared_tokens(tmp_path):
    assert flattened(PROMPTED, tmp_path, ids=()).shared_token_share == 0


@pytest.mark.parametrize(
    ("facts", "settings"),
    [
        ({"sharding": Sharding(4, engine="none")}, {}),
        ({"sharding": Sharding(2), "world_size": 4}, {}),
        ({"compiled": True, "world_size": 2}, {}),
        ({"own_order": "`group_by_length`"}, {}),
        ({}, {"batching": "group_by_length"}),
        ({}, {"padding_side": "left"}),
        ({}, {"length_buckets": 2, "tokens_per_pass": None}),
        ({"world_size": 3}, {"packing": True}),
    ],
)
def test_every_kind_of_run_gets_its_table(facts, settings):
    found = outcomes(np.random.default_rng(0).integers(1, 65, 101), settings, **facts)
    assert found["stock"].positions_per_step > found["flatten"].positions_per_step
