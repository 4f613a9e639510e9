import copy
import subprocess
import sys

import pytest

from smartpad_llamafactory.arguments import split
from smartpad_plugin import ConfigError


def test_a_dict_is_split_without_being_changed():
    arguments = {"stage": "sft", "pad_to_multiple_of": None, "smartpad": {"strict": True}, "alst_ulysses_degree": 2}
    before = copy.deepcopy(arguments)
    assert split(arguments, {"stage"}) == (before, {"stage": "sft"})
    assert arguments == before


def test_a_fork_keeps_the_keys_that_it_knows():
    assert split({"sequence_parallel_size": 2}, {"sequence_parallel_size"})[1] == {"sequence_parallel_size": 2}


@pytest.mark.parametrize(
    "ours",
    [
        ["--pad_to_multiple_of", "-8", "--smartpad.strict", "true"],
        ["--pad-to-multiple-of=-8", "--smartpad", "{strict: 'true'}"],
    ],
)
def test_an_argv_list_is_split(ours):
    config, rest = split(["--do_train", *ours, "--report_to", "a", "b"], set())
    assert rest == ["--do_train", "--report_to", "a", "b"]
    assert (config["pad_to_multiple_of"], config["smartpad"], config["do_train"]) == ("-8", {"strict": "true"}, True)


def test_starting_python_loads_the_watcher_and_nothing_else():
    script = (
        "import sys; sys.path[:0] = sys.argv[1:]; before = set(sys.modules); import smartpad_llamafactory as s;"
        "s.install(); s.install(); print(sorted(set(sys.modules) - before), len(sys.meta_path))"
    )
    output = subprocess.check_output([sys.executable, "-S", "-c", script, *sys.path], text=True)
    loaded = [f"smartpad_llamafactory{part}" for part in ("", ".modules", ".watcher")]
    assert output.strip() == f"{loaded} 4"
    assert "smartpad_llamafactory.watcher" in sys.modules


@pytest.mark.parametrize("text", ["{strict: !!bool maybe}", "{strict: ["])
def test_a_block_that_does_not_parse_is_refused(text):
    with pytest.raises(ConfigError, match="a block such as"):
        split(["--smartpad", text], set())
