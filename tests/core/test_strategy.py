from dataclasses import replace

import pytest
from packaging.version import Version

from smartpad_plugin import ConfigError, Loss, RunFacts, Settings
from smartpad_plugin.config.facts import HostLayout
from smartpad_plugin.config.trainer import TrainerInfo
from smartpad_plugin.planning import step_rules
from smartpad_plugin.planning.explain import explain_strategy
from smartpad_plugin.planning.info import RunInfo
from smartpad_plugin.planning.strategy import BATCHING, FLATTENING, Strategy

AUTO = Strategy(Settings())


@pytest.mark.parametrize(
    ("strategy", "layout"),
    [
        (AUTO, "flatten"),
        (AUTO.without("why", "regroup"), "flatten"),
        (AUTO.without("why", *FLATTENING), "regroup"),
        (AUTO.without("why", *BATCHING), "host"),
        (Strategy(Settings(), {"merge": "why"}, compiled=True), "host"),
    ],
)
def test_auto_takes_the_fastest_layout_and_says_why_not(strategy, layout):
    assert strategy.checked().layout == layout
    assert ("why" in explain_strategy(strategy)[-1]) == (layout != "flatten")


def test_a_forced_layout_stops_only_if_it_is_not_exact():
    assert (
        Strategy(Settings(batching="flatten"), {"regroup": "no", "merge": "no"}, compiled=True).checked().layout
        == "flatten"
    )
    with pytest.raises(ConfigError, match=r"batching: regroup.*the reason"):
        Strategy(Settings(batching="regroup")).without("the reason", "regroup").checked()


def decide(facts=None, **settings):
    return step_rules.choose_strategy(RunInfo.certain(RunFacts(**facts or {}), Settings(**settings))).checked()


@pytest.mark.parametrize(
    ("facts", "settings", "merges", "skips"),
    [
        ({}, {}, True, True),
        ({}, {"batching": "regroup"}, True, True),
        ({}, {"tokens_per_pass": None, "skip_unlabelled": False}, False, False),
        ({}, {"batching": "host", "tokens_per_pass": 512, "skip_unlabelled": True}, False, False),
        ({}, {"packing": True}, True, True),
        ({}, {"packing": True, "batching": "host"}, False, False),
        ({"batch_effect": "NEFTune"}, {"packing": True}, False, False),
        ({"host_layout": HostLayout.SAMPLE_PACKING}, {}, True, True),
        ({"host_layout": HostLayout.SAMPLE_PACKING, "compiled": True}, {}, False, False),
        ({"host_layout": HostLayout.PADDING_FREE, "stage": "dpo"}, {}, False, False),
        ({"host_layout": HostLayout.SHIFT_ATTN}, {}, False, False),
        ({}, {"length_buckets": 2}, False, False),
        ({"stage": "dpo"}, {}, True, True),
        ({"stage": "dpo"}, {"batching": "regroup"}, True, False),
        ({"stage": "rm"}, {}, True, False),
        ({"stage": "rm", "scores_by_position": True}, {}, True, True),
        ({"fixed_buffers": "`use_kt`"}, {}, False, True),
        ({"compiled": True}, {}, True, False),
        ({"compiled": True}, {"batching": "regroup"}, False, False),
        ({"compiled": True, "stage": "dpo"}, {"batching": "flatten"}, False, False),
        ({"own_order": "`group_by_length`"}, {}, True, True),
    ],
)
def test_merging_and_skipping(facts, settings, merges, skips):
    strategy = decide(facts, **settings)
    assert (strategy.uses("merge"), strategy.uses("skip")) == (merges, skips)
    assert not any(line.endswith("None") for line in explain_strategy(strategy))


@pytest.mark.parametrize(
    ("facts", "settings", "line"),
    [
        ({}, {}, "auto: "),
        ({"stage": "dpo"}, {"share_prefixes": "True"}, "true, as set"),
        ({}, {"share_prefixes": "no"}, "false, as set"),
        ({}, {"batching": "regroup"}, "false: `batching: regroup`"),
        ({}, {"batching": "host", "share_prefixes": True}, "false: `batching: host`"),
        ({}, {"packing": True}, "auto: "),
        ({"compiled": True}, {"batching": "flatten"}, "false: "),
    ],
)
def test_sharing_needs_a_flat_row_of_any_length(facts, settings, line):
    strategy = decide(facts, **settings)
    assert strategy.uses("share") == (not line.startswith("false"))
    assert any(each.startswith(f"share_prefixes = {line}") for each in explain_strategy(strategy))


@pytest.mark.parametrize(
    ("key", "value"), [("tokens_per_pass", 512), ("skip_unlabelled", True), ("share_prefixes", True)]
)
def test_insisting_where_it_cannot_be_done_names_the_key_and_the_reason(key, value):
    with pytest.raises(ConfigError, match=f"`smartpad.{key}: .*`shift_attn` lays out the batches. Use auto"):
        decide({"host_layout": HostLayout.SHIFT_ATTN}, **{key: value})


@pytest.mark.parametrize(
    ("torch", "layout"), [("2.5.1+cu121", "host"), ("2.6.0a0+df5bbc0", "flatten"), ("2.10.0", "flatten")]
)
def test_an_old_torch_keeps_only_the_alignment(torch, layout):
    info = replace(RunInfo.certain(RunFacts(), Settings()), trainer=TrainerInfo(torch=Version(torch)))
    strategy = step_rules.choose_strategy(info)
    assert (strategy.layout, not strategy.uses("pad")) == (layout, False)
    assert ("needs torch 2.6 or later, and 2.5.1 is" in explain_strategy(strategy)[-1]) == (layout == "host")


def test_forced_flattening_of_packs_that_a_rule_keeps_in_place_names_the_reason():
    info = replace(RunInfo.certain(RunFacts(), Settings(batching="flatten", packing=True)), loss=Loss(None, "my loss"))
    with pytest.raises(ConfigError, match=r"batching: flatten.*my loss"):
        step_rules.choose_strategy(info).checked()
