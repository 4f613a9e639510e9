import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from smartpad_plugin.cli.main import main

ROOT = Path(__file__).parents[2]
HOSTS = {
    "llamafactory": lambda model: {"model_name_or_path": model, "do_train": True},
    "axolotl": lambda model: {"base_model": model, "plugins": ["smartpad_axolotl.SmartPadPlugin"]},
}


@pytest.fixture
def write(tmp_path, model_folder):
    def write_config(host, **keys):
        path = tmp_path / "config.yaml"
        model = model_folder(num_attention_heads=28, num_key_value_heads=4)
        path.write_text(yaml.safe_dump({**HOSTS[host](model), **keys}))
        return path

    return write_config


def invoke(path, *flags):
    return CliRunner().invoke(main, ["plan", str(path), *flags], catch_exceptions=False)


def planned(path):
    result = invoke(path, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def refusal(path):
    result = invoke(path, "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    (message,) = result.stderr.splitlines()
    return message


@pytest.mark.parametrize("host", HOSTS)
def test_planning_needs_no_host_and_no_torch(write, host):
    assert not any(map(find_spec, ("torch", "llamafactory", "axolotl")))
    command = [Path(sys.executable).with_name("smartpad"), "plan", write(host), "--json"]
    result = json.loads(subprocess.check_output(command))
    assert (result["host"], result["pad_to_multiple_of"], result["warnings"]) == (host, 32, [])
    assert "attention heads: 28, from num_attention_heads" in result["reasons"][0]


@pytest.mark.parametrize(
    ("host", "keys", "multiple"),
    [
        ("llamafactory", {"fp8": True, "sequence_parallel_size": 4}, 64),
        ("llamafactory", {"fp8": "false", "sequence_parallel_size": "4"}, 32),
        ("llamafactory", {"fp8": True, "fp8_backend": "TE", "alst_ulysses_degree": 4}, 64),
        ("llamafactory", {"sequence_parallel_size": 3, "sequence_parallel_mode": "zigzag-ring"}, 48),
        ("axolotl", {"fp8": True, "context_parallel_size": 4}, 64),
        ("axolotl", {"fp8": True, "sequence_parallel_degree": 4}, 64),
        ("axolotl", {"fp8": True, "context_parallel": {"size": 8, "ring_size": 2}}, 128),
        ("axolotl", {"fp8": True, "fp8_config": {"recipe": "rowwise_with_gw_hp"}, "context_parallel_size": 4}, 32),
    ],
)
def test_each_hosts_keys_are_read(write, host, keys, multiple):
    assert planned(write(host, **keys))["pad_to_multiple_of"] == multiple


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"pad_to_multiple_of": "sixteen"}, "`pad_to_multiple_of`"),
        ({"smartpad": {"strickt": True}}, "Did you mean `strict`"),
        ({"fp8": True, "fp8_backend": "cutlass"}, "`fp8_backend` cannot be 'cutlass'. Accepted: auto, torchao"),
        ({"fp8": True, "pad_to_multiple_of": 20, "smartpad": {"strict": True}}, "multiple of 16"),
    ],
)
def test_bad_input_exits_2_with_one_message(write, host, keys, named):
    assert named in refusal(write(host, **keys))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"a: [1,\n b: }", "line 2"),
        (b"", "no `key: value` lines"),
        (b"a: 1", "neither host"),
        (b"a: \xff\xfe", "UTF-8"),
        (b"a: !!python/object/apply:print [1]", "constructor"),
        (b"[" * 5000, "nested too deeply"),
        pytest.param(b"#" * (11 << 20), "over 10 MB", id="large"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_names_the_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "c.yaml").write_bytes(content)
    assert cause in refusal(tmp_path / "c.yaml")


def test_axolotl_without_the_plugin_line_is_warned(write):
    assert "plugins: [smartpad_axolotl.SmartPadPlugin]" in planned(write("axolotl", plugins=None))["warnings"][0]


def test_an_unreadable_model_falls_back_and_its_name_stays_text(write):
    result = invoke(write("llamafactory", model_name_or_path="/[/bold]\x1b[31m"))
    text = " ".join(result.stdout.split())
    assert "pad_to_multiple_of 8" in text
    assert "falls back" in text
    assert "/[/bold]\\x1b[31m" in text


EXAMPLES = {
    "llama3_8b": (32, 8, 32),
    "qwen2_5_7b_fp8": (28, 4, 32),
    "qwen2_5_7b_ulysses4": (28, 4, 32),
    "manual_multiple": (28, 4, 64),
    "cpu_quickstart": (9, 3, 16),
}


@pytest.mark.parametrize("path", [path for host in HOSTS for path in (ROOT / "configs" / host).iterdir()], ids=str)
def test_the_shipped_configs_plan_as_they_say(path, tmp_path, model_folder):
    heads, kv_heads, multiple = EXAMPLES[path.stem]
    config = yaml.safe_load(path.read_text())
    key = "base_model" if "base_model" in config else "model_name_or_path"
    config[key] = model_folder(num_attention_heads=heads, num_key_value_heads=kv_heads)
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    result = planned(tmp_path / "c.yaml")
    assert (result["pad_to_multiple_of"], result["warnings"]) == (multiple, [])
