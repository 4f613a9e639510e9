"""The plan for Axolotl's `tiled_mlp`."""

import pytest

from smartpad_plugin import ConfigError, make_plan
from smartpad_plugin.planning.info import RunInfo
from smartpad_plugin.planning.step_rules import choose_strategy
from smartpad_plugin.plugins import create_manager
from smartpad_plugin.run import parse_config

FOUR = {"tiled_mlp_num_shards": 4}


@pytest.fixture
def planned(model_folder):
    def plan(**keys):
        config = {"base_model": model_folder(num_attention_heads=32), "tiled_mlp": True, "fp8": True, **keys}
        run = parse_config(create_manager(), config, "axolotl", {})
        return make_plan(run.facts, run.settings), choose_strategy(RunInfo.certain(run.facts, run.settings))

    return plan


@pytest.mark.parametrize(
    ("keys", "base"),
    [
        (FOUR, 64),
        ({**FOUR, "tiled_mlp": False}, 16),
        ({**FOUR, "context_parallel_size": 2, "deepspeed": {}}, 128),
        ({**FOUR, "micro_batch_size": 2}, 64),
        ({"tiled_mlp_num_shards": 3}, 48),
        ({"tiled_mlp_num_shards": 1}, 16),
        ({"tiled_mlp_num_shards": 12, "fp8": False}, 24),
        ({"sequence_len": 32_768}, 16),
        ({"sequence_len": 40_000}, 32),
        ({"sequence_len": 32_768, "micro_batch_size": 2, "sample_packing": True}, 32),
        ({"sequence_len": 32_768, "micro_batch_size": 2, "smartpad": {"packing": True}}, 32),
        ({"sequence_len": 500_000}, 64),
    ],
)
def test_each_tile_is_aligned(planned, keys, base):
    assert planned(**keys)[0].rounding.kernel_multiple == base


@pytest.mark.parametrize(
    ("keys", "layout", "merges"),
    [
        ({}, "flatten", True),
        ({**FOUR, "micro_batch_size": 2}, "flatten", True),
        ({**FOUR, "rl": "dpo"}, "flatten", True),
        ({"sequence_len": 40_000, "smartpad": {"tokens_per_pass": 32_768}}, "flatten", True),
        ({"sequence_len": 16_384, "micro_batch_size": 2}, "flatten", True),
        ({"sequence_len": 16_384, "micro_batch_size": 5}, "regroup", True),
        ({"sequence_len": 16_384, "micro_batch_size": 5, "fp8": False}, "flatten", True),
        ({"smartpad": {"tokens_per_pass": 70_000}}, "regroup", True),
    ],
)
def test_the_layout(planned, keys, layout, merges):
    plan, strategy = planned(**keys)
    assert (plan.batching, strategy.uses("merge")) == (layout, merges)


def test_a_multiple_that_breaks_the_tiles_and_an_unknown_count_get_warnings(planned):
    assert "in 4 tiles needs a multiple of 64" in planned(**FOUR, pad_to_multiple_of=32)[0].warnings[0]
    assert "Set `tiled_mlp_num_shards`" in planned(sequence_len=70_000)[0].warnings[0]
    assert "Set `tiled_mlp_num_shards`" in planned(sequence_len=40_000, micro_batch_size=2)[0].warnings[0]
    with pytest.raises(ConfigError, match="more tiles than are aligned"):
        planned(sequence_len=40_000, smartpad={"tokens_per_pass": 70_000})
    assert not planned(sequence_len=65_536)[0].warnings
