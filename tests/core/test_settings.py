import pytest

from smartpad_plugin import ConfigError
from smartpad_plugin.config.settings import Settings, read_settings


@pytest.mark.parametrize(
    ("given", "meant"),
    [("auto", "auto"), ("Auto", "auto"), (" AUTO ", "auto"), (32, 32), ("32", 32), (1, 1), (1 << 20, 1 << 20)]
    + [(null, 1) for null in (None, "None", "null", "~")],
)
def test_the_multiple_means_what_it_appears_to(given, meant):
    assert read_settings({"pad_to_multiple_of": given}).pad_to_multiple_of == meant


def test_an_absent_multiple_is_auto():
    assert read_settings({}).pad_to_multiple_of == "auto"


@pytest.mark.parametrize("value", [0, -8, 3.5, True, False, "sixteen", (1 << 20) + 1, "", [8], {"a": 1}, "9" * 5000])
def test_a_bad_multiple_names_the_key_and_what_is_accepted(value):
    with pytest.raises(ConfigError, match=r"`pad_to_multiple_of` cannot be .*auto, an integer from 1 to 1,048,576"):
        read_settings({"pad_to_multiple_of": value})


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"head_aligment": False}, "'head_aligment'.*Did you mean `head_alignment`.*Accepted: enabled"),
        ({"pad_to_multiple_of": 8}, "belongs at the top level"),
        ({3: 4}, "unknown key 3"),
        ({"strict": "maybe"}, "`smartpad.strict`.*true or false"),
        ({"batching": "sorted"}, "`smartpad.batching`.*auto"),
        ({"length_buckets": 0}, "`smartpad.length_buckets`.*positive integer"),
        ({"packing_strategy": "ffd"}, "`smartpad.packing_strategy`.*bfd, bfd_split, wrapped"),
        ({"pad_token": ["PAD"]}, "`smartpad.pad_token`.*in quotes"),
        ("yes", "`smartpad` cannot be"),
    ],
)
def test_a_bad_block_is_explained(block, message):
    with pytest.raises(ConfigError, match=message):
        read_settings({"smartpad": block})


def test_a_block_that_spells_out_every_default_changes_nothing():
    block = {"enabled": "True", "head_alignment": True, "strict": False, "batching": "AUTO", "length_buckets": None}
    block |= {"packing": False, "packing_strategy": "bfd", "eval_packing": None}
    block |= {"pad_token": "auto", "padding_side": "auto"}
    assert read_settings({"smartpad": block}) == Settings()


@pytest.mark.parametrize(("value", "enabled"), [("1", False), ("true", False), ("0", True), ("", True)])
def test_the_environment_switches_smartpad_off(monkeypatch, value, enabled):
    monkeypatch.setenv("SMARTPAD_DISABLE", value)
    assert read_settings({"smartpad": {"enabled": True}}).enabled is enabled


@pytest.mark.parametrize(
    ("given", "meant"), [(" Auto", "auto"), (4096, 4096), ("4096", 4096), (None, None), ("Null", None)]
)
def test_the_budget_means_what_it_appears_to(given, meant):
    assert read_settings({"smartpad": {"tokens_per_pass": given}}).tokens_per_pass == meant


@pytest.mark.parametrize("value", [0, -1, "many", "4k", 2.5, True, False, [8]])
def test_a_bad_budget_names_the_key_and_what_is_accepted(value):
    with pytest.raises(ConfigError, match=r"`smartpad.tokens_per_pass` cannot be .*auto, a positive integer, or null"):
        read_settings({"smartpad": {"tokens_per_pass": value}})


@pytest.mark.parametrize(("given", "meant"), [("AUTO", "auto"), (None, "auto"), ("yes", True), (False, False)])
def test_skipping_is_a_flag_or_auto(given, meant):
    assert read_settings({"smartpad": {"skip_unlabelled": given}}).skip_unlabelled == meant
    with pytest.raises(ConfigError, match=r"`smartpad.skip_unlabelled` cannot be 'some'.*auto, true or false"):
        read_settings({"smartpad": {"skip_unlabelled": "some"}})


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("20GB", 20 * 10**9),
        (" 20 gib ", 20 << 30),
        ("1.5G", 15 * 10**8),
        (2e10, 20 * 10**9),
        ("500000", 500_000),
        (None, "auto"),
        ("Auto", "auto"),
    ],
)
def test_a_memory_limit_means_what_it_appears_to(given, meant):
    assert read_settings({"smartpad": {"memory_limit": given}}).memory_limit == meant


@pytest.mark.parametrize(
    "value",
    [
        0,
        -1,
        "-5GB",
        "plenty",
        "20 apples",
        "20,5GB",
        "20 GB free",
        "80%",
        0.8,
        20,
        True,
        "",
        [1],
        float("inf"),
        float("nan"),
        "9" * 5000,
    ],
)
def test_a_bad_memory_limit_names_the_key_and_what_is_accepted(value):
    with pytest.raises(ConfigError, match=r"`smartpad.memory_limit` cannot be .*a size such as 20GB"):
        read_settings({"smartpad": {"memory_limit": value}})


@pytest.mark.parametrize("value", [["a", "b.c"], "a, b.c", "[a,b.c]", " ['a', \"b.c\"] ", ["a ", "b.c", ""]])
def test_packages_whose_hooks_only_watch_are_read_as_people_list_them(value):
    assert read_settings({"smartpad": {"read_only_hooks": value}}).read_only_hooks == ("a", "b.c")


@pytest.mark.parametrize("value", [True, 3, [3], {"a": 1}, ["my-tracker"], "a b", "hooks/watch.py"])
def test_anything_else_there_is_refused_by_name(value):
    with pytest.raises(ConfigError, match=r"`smartpad.read_only_hooks` cannot be .* a list of packages"):
        read_settings({"smartpad": {"read_only_hooks": value}})
