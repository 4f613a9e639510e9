import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smartpad_plugin import ConfigError, Constraint, Fp8, ModelShape, RunFacts, Settings, Sharding, hookimpl, make_plan
from smartpad_plugin.errors import PluginError
from smartpad_plugin.plugins import create_manager

AO = Fp8("torchao", "tensorwise")
ULYSSES_4 = Sharding(ulysses=4)


def plan(heads=None, multiple="auto", settings=None, extra=None, positions=None, **facts):
    manager = create_manager()
    if extra is not None:

        class Extra:
            @hookimpl
            def smartpad_constraints(self):
                return extra()

        manager.register(Extra(), "extra")
    model = ModelShape(heads, learned_positions=positions, source="a test")
    return make_plan(RunFacts(model=model, **facts), Settings(pad_to_multiple_of=multiple, **settings or {}), manager)


@pytest.mark.parametrize(
    ("run", "multiple"),
    [
        ({"heads": 32}, 32),
        ({"heads": 28}, 32),
        ({"heads": 28, "fp8": AO}, 32),
        ({"heads": 28, "sharding": ULYSSES_4}, 32),
        ({"heads": 28, "fp8": AO, "sharding": ULYSSES_4}, 64),
        ({"heads": 40, "fp8": AO}, 48),
        ({"heads": None}, 8),
        ({"heads": 32, "settings": {"head_alignment": False}}, 8),
    ],
)
def test_the_table_of_multiples(run, multiple):
    result = plan(**run)
    assert result.pad_to_multiple_of == multiple
    assert not result.warnings


@pytest.mark.parametrize(
    ("run", "multiple"),
    [
        ({"fp8": Fp8("torchao", "rowwise")}, 16),
        ({"fp8": Fp8("torchao", "rowwise_with_gw_hp")}, 8),
        ({"fp8": Fp8("torchao", "tensorwise", pads_inner_dim=True)}, 8),
        ({"fp8": Fp8("torchao", "mxfp8")}, 32),
        ({"fp8": Fp8("torchao", "blockwise")}, 128),
        ({"fp8": Fp8("torchao", "nvfp4")}, 128),
        ({"fp8": Fp8("te", "delayed")}, 16),
        ({"fp8": Fp8("te", "current"), "training": False}, 8),
        ({"fp8": Fp8("te", "mxfp8"), "training": False}, 32),
        ({"fp8": Fp8("te", "nvfp4")}, 128),
        ({"sharding": Sharding(ring=3)}, 24),
        ({"sharding": Sharding(ring=2, flex_attention=True)}, 256),
        ({"sharding": Sharding(ulysses=2, tensor_parallel=2), "fp8": AO}, 64),
    ],
)
def test_each_recipe_and_kind_of_sharding(run, multiple):
    assert plan(**run).pad_to_multiple_of == multiple


RECIPES = {None: 8, AO: 16, Fp8("te", "mxfp8"): 32, Fp8("torchao", "nvfp4"): 128}
third_party = st.builds(
    Constraint, st.integers(1, 50), st.just("x"), st.sampled_from(["sequence", "tokens_per_rank"]), st.booleans()
)


@given(
    kv_heads=st.integers(0, 12),
    fp8=st.sampled_from(list(RECIPES)),
    sharding=st.builds(Sharding, st.integers(1, 8), st.integers(1, 6), st.booleans(), st.booleans(), st.integers(1, 4)),
    others=st.lists(third_party, max_size=3),
    limit=st.integers(1, 5000),
    longest=st.integers(1, 5000),
)
def test_any_combination_of_rules_is_satisfied(kv_heads, fp8, sharding, others, limit, longest):
    heads = kv_heads * sharding.ulysses * sharding.tensor_parallel or None
    result = plan(heads, fp8=fp8, sharding=sharding, extra=lambda: others, max_length=limit)
    shards = sharding.ulysses * sharding.ring * sharding.tensor_parallel

    def satisfies(length, rules):
        return (
            length % (shards * RECIPES[fp8]) == 0
            and (sharding.ring == 1 or length % (2 * sharding.ring) == 0)
            and (sharding.ring == 1 or not sharding.flex_attention or length % (128 * sharding.ring) == 0)
            and all((length if r.applies_to == "sequence" else length // shards) % r.multiple == 0 for r in rules)
        )

    assert satisfies(result.pad_to_multiple_of, others)
    assert result.pad_to_multiple_of >= (heads or 1)
    padded = result.rounding.length(longest)
    assert longest <= padded < longest + result.pad_to_multiple_of
    assert satisfies(padded, [rule for rule in others if rule.hard])


@pytest.mark.parametrize(
    ("run", "phrases"),
    [
        ({"multiple": 20, "fp8": AO}, ["20", "TorchAO FP8", "needs a multiple of 16", "crash", "Use 32"]),
        ({"multiple": 30, "sharding": ULYSSES_4}, ["30", "Ulysses", "needs a multiple of 4", "crash", "Use 32"]),
        ({"multiple": 16, "fp8": AO, "sharding": ULYSSES_4}, ["needs a multiple of 64", "Use 64"]),
        ({"multiple": None, "fp8": AO}, ["no rounding", "needs a multiple of 16", "Use 16"]),
        ({"multiple": 3, "sharding": Sharding(ring=3)}, ["needs a multiple of 6", "balancing"]),
    ],
)
def test_a_manual_value_that_breaks_a_hard_rule_is_kept_and_warned_of(run, phrases):
    result = plan(28, **run)
    assert result.pad_to_multiple_of == (run["multiple"] or 1)
    assert any(all(phrase in warning for phrase in phrases) for warning in result.warnings)
    with pytest.raises(ConfigError, match="strict"):
        plan(28, settings={"strict": True}, **run)


def test_a_soft_rule_only_warns_even_when_strict():
    (warning,) = plan(28, 20, settings={"strict": True}).warnings
    assert "prefers a multiple of 8" in warning


@pytest.mark.parametrize("run", [{"multiple": 48, "fp8": AO}, {"multiple": 1}, {"multiple": 8}])
def test_a_sound_manual_value_gets_no_warning(run):
    assert not plan(28, **run).warnings


@pytest.mark.parametrize("limit", [{"max_length": 234}, {"positions": 240}])
def test_soft_rules_give_way_at_a_limit(limit):
    rounding = plan(32, **limit).rounding
    assert [rounding.length(n) for n in (33, 224, 225, 234)] == [64, 224, 232, 240]
    assert plan(32).rounding.length(225) == 256


def test_a_manual_value_does_not_give_way():
    assert plan(32, 64, max_length=234).rounding.length(234) == 256


def test_a_model_too_short_for_a_hard_rule_stops_early_and_a_soft_one_gives_way():
    with pytest.raises(ConfigError, match=r"only 100 learned positions.*Cut samples to 96"):
        plan(12, positions=100, max_length=100, fp8=AO)
    rounding = plan(12, positions=100, max_length=100).rounding
    assert [rounding.length(length) for length in (90, 96, 97, 100)] == [96, 96, 97, 100]


def test_padding_to_the_maximum_length_is_aligned():
    rounding = plan(32, max_length=100, pad_to_max_length=True).rounding
    assert [rounding.length(n) for n in (1, 100, 200)] == [104, 104, 208]


def test_a_plan_is_frozen_data():
    result = plan(28, fp8=AO)
    assert pickle.loads(pickle.dumps(result)) == result == plan(28, fp8=AO)
    assert json.loads(json.dumps(result.to_dict()))["pad_to_multiple_of"] == 32
    with pytest.raises(AttributeError):
        result.reasons = ()


@pytest.mark.parametrize("extra", [lambda: 16, lambda: [Constraint(0, "x")], lambda: 1 / 0])
def test_a_faulty_plugin_is_named(extra):
    with pytest.raises(PluginError, match="'extra' failed"):
        plan(extra=extra)


def test_managers_share_no_plugins():
    assert plan(extra=lambda: Constraint(5, "x")).pad_to_multiple_of == 40
    assert plan().pad_to_multiple_of == 8
