import pytest
from packaging.version import Version

from smartpad_plugin import ConfigError, RunFacts, Settings
from smartpad_plugin.config.facts import HostLayout
from smartpad_plugin.config.trainer import TrainerFacts
from smartpad_plugin.planning import step_rules
from smartpad_plugin.planning.decision import Decision

AUTO = Decision(Settings())


@pytest.mark.parametrize(
    ("decision", "layout"),
    [
        (AUTO, "flatten"),
        (AUTO.without("why", "regroup"), "flatten"),
        (AUTO.without("why", "flatten"), "regroup"),
        (AUTO.without("why"), "host"),
        (Decision(Settings(), left_alone="why"), "host"),
    ],
)
def test_auto_takes_the_fastest_layout_and_says_why_not(decision, layout):
    assert decision.checked().layout == layout
    assert ("why" in decision.explain()[-1]) == (layout != "flatten")


def test_a_forced_layout_stops_only_if_it_is_not_exact():
    assert Decision(Settings(batching="flatten"), {"regroup": "no"}, "no").checked().layout == "flatten"
    with pytest.raises(ConfigError, match=r"batching: regroup.*the reason"):
        Decision(Settings(batching="regroup")).without("the reason", "regroup").checked()


def decide(facts=None, **settings):
    return step_rules.decide(RunFacts(**facts or {}), Settings(**settings)).checked()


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
    decision = decide(facts, **settings)
    assert (decision.merges, decision.skips_unlabelled) == (merges, skips)
    assert not any(line.endswith("None") for line in decision.explain())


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
    decision = decide(facts, **settings)
    assert decision.shares == (not line.startswith("false"))
    assert any(each.startswith(f"share_prefixes = {line}") for each in decision.explain())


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
    decision = step_rules.decide(RunFacts(), Settings(), TrainerFacts(torch=Version(torch)))
    assert (decision.layout, "pad" in decision.declined) == (layout, False)
    assert ("needs torch 2.6 or later, and 2.5.1 is" in decision.explain()[-1]) == (layout == "host")
