import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from smartpad_plugin import ConfigError
from smartpad_plugin.cli.compare import _check_writable
from smartpad_plugin.cli.main import main
from smartpad_plugin.config.files import load_config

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


@pytest.mark.parametrize("path", [path for host in HOSTS for path in (ROOT / "configs" / host).glob("*.yaml")], ids=str)
def test_the_shipped_configs_plan_as_they_say(path, tmp_path, model_folder):
    heads, kv_heads, multiple = EXAMPLES[path.stem]
    config = yaml.safe_load(path.read_text())
    key = "base_model" if "base_model" in config else "model_name_or_path"
    config[key] = model_folder(num_attention_heads=heads, num_key_value_heads=kv_heads)
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    result = planned(tmp_path / "c.yaml")
    assert (result["pad_to_multiple_of"], result["warnings"]) == (multiple, [])


CLEAN = """\
base_model: {model}
plugins: [smartpad_axolotl.SmartPadPlugin]
fp8: true
context_parallel_size: 4
sequence_len: 4096
smartpad: {{batching: host}}
"""
SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "quotes": lambda text: text.replace(": 4096", ': "4096"').replace("size: 4", "size: '4'").encode(),
    "letter case": lambda text: text.replace("true", "TRue").replace("host}", "HOST}").encode(),
    "anchors": lambda text: ("x: &x {batching: host}\n" + text.replace("d: {batching: host}", "d: {<<: *x}")).encode(),
    "JSON": lambda text: json.dumps(yaml.safe_load(text), indent="\t").encode("utf-8-sig"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_config_as_people_save_it_plans_like_a_clean_one(tmp_path, model_folder, way):
    model = Path(model_folder(num_attention_heads=28, num_key_value_heads=4)).rename(tmp_path / "模型 é")
    text = CLEAN.format(model=model)
    clean, saved = tmp_path / "clean.yaml", tmp_path / f"设置 é.{'json' if way == 'JSON' else 'yml'}"
    clean.write_text(text, encoding="utf-8")
    saved.write_bytes(SAVED[way](text))
    assert planned(saved) == planned(clean)
    assert planned(saved)["pad_to_multiple_of"] == 64


@pytest.mark.parametrize("level", ["[{uses}]", "{{<<: [{uses}]}}"])
def test_an_alias_bomb_is_refused(tmp_path, level):
    def config(depth):
        lines = [f"a{n + 1}: &a{n + 1} " + level.format(uses=", ".join([f"*a{n}"] * 9)) for n in range(depth)]
        (tmp_path / "c.yaml").write_text("\n".join(["base_model: /none", "a0: &a0 {x: 1}", *lines]))
        return tmp_path / "c.yaml"

    assert planned(config(2))["host"] == "axolotl"
    assert "alias bomb" in refusal(config(12))


def test_overrides_strict_and_the_world_size(write):
    path = write("axolotl", fp8=True)
    assert "pad_to_multiple_of  20" in invoke(path, "pad_to_multiple_of=20").stdout
    assert [invoke(path, f"pad_to_multiple_of={value}", "--strict").exit_code for value in (20, 48)] == [2, 0]
    assert "world size of 6" in invoke(path, "context_parallel.size=4", "--world-size", "6").stderr
    assert "key=value" in invoke(path, "fp8").stderr


def test_the_pad_token_is_read_from_the_tokenizers_files(write, tmp_path):
    path = write("llamafactory")
    assert planned(path)["pad_token"] is None
    (tmp_path / "model" / "tokenizer_config.json").write_text('{"eos_token": {"content": "</s>"}}')
    (tmp_path / "model" / "tokenizer.json").write_text('{"model": {"vocab": {"</s>": 0, "<spare>": 1}}}')
    assert planned(path)["pad_token"] == "</s>"
    assert "'<spare>', as set" in invoke(path, "smartpad.pad_token=<spare>").stdout


@pytest.mark.parametrize("command", [["plan", "--data"], ["compare"]])
def test_without_the_host_these_say_what_is_missing(write, command):
    result = CliRunner().invoke(main, [*command, str(write("axolotl"))], catch_exceptions=False)
    assert result.exit_code == 2
    assert "needs axolotl itself" in result.stderr


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"stage": "rm", "smartpad": {"padding_side": "left"}}, "reads its score at a position"),
        ({"sequence_parallel_size": 2, "smartpad": {"padding_side": "left"}}, "discards the attention mask"),
        ({"stage": "dpo", "smartpad": {"packing": True}}, "dpo stage"),
        ({"smartpad": {"packing": True, "batching": "group_by_length"}}, "cannot work with `smartpad.packing`"),
    ],
)
def test_settings_that_would_corrupt_a_run_are_refused(write, keys, message):
    assert message in refusal(write("llamafactory", **keys))


def test_pretraining_is_warned_that_bfd_cuts_documents(write):
    warned = [
        planned(write("llamafactory", stage="pt", smartpad={"packing": True, "packing_strategy": name}))["warnings"]
        for name in ("bfd", "bfd_split")
    ]
    assert "Set `bfd_split`" in warned[0][0]
    assert warned[1] == []


def test_an_exponent_is_a_number_as_in_the_hosts(tmp_path):
    (tmp_path / "c.yaml").write_text("val_size: 1e-2\nmodel_revision: 12e3456")
    assert load_config(tmp_path / "c.yaml") == {"val_size": 0.01, "model_revision": "12e3456"}


@pytest.mark.parametrize(
    "value",
    [
        *("!!bool maybe", "!!int ''", "!!int x", "!!float ''", "!!timestamp soon", "!!binary é", "!!set [a]"),
        *("!!omap [1]", "!!bool [1]", "!own 1", "2024-13-45", "{!!bool maybe: 1}", r'"\UFFFFFFFF"', "0x" + "f" * 4000),
    ],
    ids=lambda value: value[:20],
)
def test_a_value_that_yaml_cannot_build_is_refused(write, value):
    path = write("axolotl")
    overridden = invoke(path, f"sequence_len={value}")
    assert overridden.exit_code == 2
    assert "cannot parse the value of sequence_len" in overridden.stderr
    path.write_text(f"base_model: /none\nsequence_len: {value}", encoding="utf-8")
    assert f"cannot parse {path}" in refusal(path)


def test_a_bad_tag_is_named_with_its_line(tmp_path):
    (tmp_path / "c.yaml").write_text("base_model: /none\nx: !!bool maybe")
    assert "line 2: 'maybe' is no valid bool" in refusal(tmp_path / "c.yaml")


@pytest.mark.parametrize("name", ["~nobody1/a.json", "~a\0b", "a\0.json"], ids=repr)
def test_a_path_that_leads_nowhere_is_left_to_the_host(write, tmp_path, name):
    assert planned(write("llamafactory", deepspeed=name))["pad_to_multiple_of"] == 32
    (tmp_path / "launch.yaml").write_text(yaml.safe_dump({"deepspeed_config": {"deepspeed_config_file": name}}))
    assert invoke(write("axolotl"), "--accelerate-config", str(tmp_path / "launch.yaml")).exit_code == 0


def test_compare_takes_any_output_dir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="inside the run's `output_dir`"):
        _check_writable(Path("~nobody1/run/compare"), "~nobody1/run")
    with pytest.raises(ConfigError, match="no usable path"):
        _check_writable(tmp_path, "a\0b")


@pytest.mark.parametrize("variable", ["USE_V1", "USE_MCA", "USE_MEGATRON_BRIDGE"])
def test_llamafactorys_other_stacks_are_recognised(write, monkeypatch, variable):
    monkeypatch.setenv(variable, "0")
    assert planned(write("llamafactory"))["enabled"]
    monkeypatch.setenv(variable, "True")
    result = planned(write("llamafactory"))
    assert not result["enabled"]
    assert f"({variable}) builds its own batches" in result["warnings"][0]
    assert variable in refusal(write("llamafactory", pad_to_multiple_of=16))
