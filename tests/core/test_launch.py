"""What is detected from a launcher's settings, and which degrees are refused."""

import json
from pathlib import Path

import pytest

from smartpad_plugin import ConfigError, Fp8, ModelShape, RunFacts, Settings, Sharding, make_plan
from smartpad_plugin.config.files import load_config
from smartpad_plugin.config.launch import environment_of
from smartpad_plugin.plugins import create_manager
from smartpad_plugin.run import parse_config

ACCELERATE = Path(__file__).parents[2] / "configs" / "accelerate"
FP8 = {"ACCELERATE_MIXED_PRECISION": "fp8"}
TE = {**FP8, "ACCELERATE_FP8_BACKEND": "TE"}


def parse(environment=None, **keys):
    return parse_config(create_manager(), {"model_name_or_path": "/none", **keys}, None, environment or {})


@pytest.mark.parametrize(
    ("keys", "environment", "fp8"),
    [
        ({}, {"ACCELERATE_MIXED_PRECISION": "bf16"}, None),
        ({"fp8": True}, {}, Fp8("torchao", "rowwise")),
        ({"fp8": True, "fp8_backend": "auto"}, TE, Fp8("te", "delayed")),
        ({}, {**FP8, "ACCELERATE_FP8_BACKEND": "AO"}, Fp8("torchao", "tensorwise")),
        ({}, TE, Fp8("te", "delayed")),
        ({}, {**TE, "ACCELERATE_FP8_USE_MXFP8_BLOCK_SCALING": "True"}, Fp8("te", "mxfp8")),
        ({"deepspeed": {"msamp": {"enabled": True}}}, {}, Fp8("msamp", "delayed")),
    ],
)
def test_fp8_is_found_wherever_it_is_set(keys, environment, fp8):
    assert parse(environment, **keys).facts.fp8 == fp8


def test_a_degree_is_found_in_variables_and_in_a_deepspeed_file(tmp_path):
    sizes = {"PARALLELISM_CONFIG_SP_SIZE": "4", "PARALLELISM_CONFIG_CP_SIZE": "2"}
    assert parse(sizes).facts.sharding == Sharding()
    assert parse({**sizes, "ACCELERATE_USE_PARALLELISM_CONFIG": "true"}).facts.sharding == Sharding(4, 2)
    file = tmp_path / "ds.json"
    file.write_text(json.dumps({"sequence_parallel_size": 2}))
    assert parse(deepspeed=str(file)).facts.sharding == Sharding(2)
    assert parse({"ACCELERATE_DEEPSPEED_CONFIG_FILE": str(file)}).facts.sharding == Sharding(2)


@pytest.mark.parametrize("path", sorted(ACCELERATE.iterdir()), ids=lambda path: path.stem)
def test_the_shipped_accelerate_files(path):
    backend, multiple = {
        "ddp": (None, 8),
        "fp8_torchao": ("torchao", 16),
        "fp8_te": ("te", 16),
        "ulysses4": (None, 32),
    }[path.stem]
    run = parse(environment_of(load_config(path)), do_train=True)
    assert (run.facts.fp8 and run.facts.fp8.backend) == backend
    assert make_plan(run.facts, run.settings).pad_to_multiple_of == multiple


@pytest.mark.parametrize(
    ("kv_heads", "sharding", "world", "message"),
    [
        (4, Sharding(8), None, "8 does not divide the 28 attention heads.*here: 1, 2, 4, 28\\."),
        (4, Sharding(7), None, "neither of 7 and the 4 KV heads"),
        (2, Sharding(4, engine="ringmaster"), None, "4 does not divide the 2 KV heads.*here: 1, 2\\."),
        (4, Sharding(4), 6, "world size of 6.*here: 1, 2\\."),
    ],
)
def test_a_degree_that_cannot_work_lists_those_that_can(kv_heads, sharding, world, message):
    with pytest.raises(ConfigError, match=message):
        make_plan(RunFacts(model=ModelShape(28, kv_heads), sharding=sharding, world_size=world), Settings())


def test_deepspeed_allows_more_ranks_than_kv_heads():
    facts = RunFacts(model=ModelShape(28, 2), sharding=Sharding(4), world_size=8)
    assert make_plan(facts, Settings()).pad_to_multiple_of == 32


@pytest.mark.parametrize("variable", ["USE_V1", "USE_MCA", "ACCELERATE_USE_MEGATRON_LM"])
def test_an_unsupported_mode_says_so(variable):
    run = parse({variable: "1"})
    assert not run.settings.enabled
    assert "does not support it" in run.facts.warnings[0]
    with pytest.raises(ConfigError, match="does not support it"):
        parse({variable: "1"}, pad_to_multiple_of="auto")
