"""`smartpad plan`'s table by GPU, and its verdict on a run that does not fit. tests/gpu holds both to training."""

import json
import re

import pytest
import yaml
from click.testing import CliRunner

from benchmarks.modelled.workloads import LLAMA_8B
from smartpad_plugin.cli.main import main

GIB = 2**30
WEIGHTS, IN_LAYERS, FOR_A_RANK = 8_029_995_008, 6_979_321_856, 2_621_440
MIXTRAL = LLAMA_8B | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "vocab_size": 32_000}
IN_MIXTRAL, IN_ATTENTION = 46_702_792_704, 1_342_177_280
HOSTS = {
    "llamafactory": {"do_train": True, "bf16": True, "per_device_train_batch_size": 1, "cutoff_len": 2048},
    "axolotl": {"plugins": ["smartpad_axolotl.SmartPadPlugin"], "gradient_checkpointing": True, "sequence_len": 2048}
    | {"adapter": "lora", "lora_r": 8, "lora_target_linear": True},
}


@pytest.fixture
def invoke(tmp_path, model_folder):
    def run(*words, host="llamafactory", model=LLAMA_8B, **keys):
        name = {"base_model" if host == "axolotl" else "model_name_or_path": model_folder(**model)}
        config = {**name, "gradient_accumulation_steps": 8, **HOSTS[host], **keys}
        (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
        command = ["plan", str(tmp_path / "c.yaml"), *words]
        return CliRunner().invoke(main, command, env={"COLUMNS": "80"}, catch_exceptions=False)

    return run


@pytest.fixture
def plan(invoke):
    return lambda *words, **keys: json.loads(invoke("--json", *words, **keys).stdout)


def test_the_table_needs_only_the_models_config(plan, invoke):
    gpus = plan()["gpus"]
    assert [gpu["bytes"] / GIB for gpu in gpus] == [16, 24, 48, 80]
    assert [(gpu["stock_fits"], gpu["fits"]) for gpu in gpus] == [(False, False), *[(True, True)] * 3]
    assert all(gpu["longest"] > 5 * gpu["stock_longest"] > 0 for gpu in gpus[1:])
    assert gpus[0]["modelled_speedup"] is None
    assert 1.2 < gpus[1]["modelled_speedup"] < gpus[3]["modelled_speedup"] < 2.5
    shown = invoke().stdout
    assert re.search(
        rf"24 GB +yes +yes +{gpus[1]['stock_longest']:,} +{gpus[1]['longest']:,} +\d+ GiB +1\.\d\d×", shown
    )
    assert max(map(len, shown.splitlines())) <= 80


@pytest.mark.parametrize(
    ("words", "sizes"), [("24GB", [24]), ("80, 24 gib", [24, 80]), ("15360MiB", [15]), ("22.5G", [22.5])]
)
def test_gpus_as_people_write_them(plan, words, sizes):
    assert [gpu["bytes"] / GIB for gpu in plan("--gpu", words)["gpus"]] == sizes


@pytest.mark.parametrize("word", ["H100", "", "0", "-24", "24TB", "24000000000", "nan"])
def test_any_other_gpu_is_refused(invoke, word):
    result = invoke(f"--gpu={word}")
    assert (result.exit_code, "`--gpu` cannot be" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, 2 * WEIGHTS + 16 * 8 * FOR_A_RANK),
        ({"lora_rank": 256}, 2 * WEIGHTS + 16 * 256 * FOR_A_RANK),
        ({"host": "axolotl", "lora_r": 256}, 2 * WEIGHTS + 16 * 256 * FOR_A_RANK),
        ({"lora_rank": 256, "lora_target": "q_proj,v_proj"}, 2 * WEIGHTS + 16 * 256 * 32 * 13_312),
        ({"lora_rank": 256, "optim": "sgd"}, 2 * WEIGHTS + 8 * 256 * FOR_A_RANK),
        ({"additional_target": "lm_head"}, 2 * WEIGHTS + 16 * (8 * FOR_A_RANK + 128_256 * 4096)),
        ({"quantization_bit": 4}, 2 * WEIGHTS - 1.484 * IN_LAYERS + 16 * 8 * FOR_A_RANK),
        (
            {"model": LLAMA_8B | {"quantization_config": {"quant_method": "gptq", "bits": 4}}},
            2 * WEIGHTS - 1.484 * IN_LAYERS + 128 * FOR_A_RANK,
        ),
        ({"bf16": False}, 2 * WEIGHTS + 128 * FOR_A_RANK),
        ({"model": LLAMA_8B | {"quantization_config": {"quant_method": "fp8"}}}, 2 * WEIGHTS + 128 * FOR_A_RANK),
        ({"lora_rank": 256, "lora_target": "self_attn.q_proj,self_attn.v_proj"}, 2 * WEIGHTS + 16 * 256 * 32 * 13_312),
        (
            {"model": MIXTRAL, "quantization_bit": 4, "lora_rank": 64},
            2 * IN_MIXTRAL - 1.484 * IN_ATTENTION + 16 * 64 * 851_968,
        ),
        ({"finetuning_type": "full"}, 16 * WEIGHTS),
        ({"finetuning_type": "full", "stage": "dpo"}, 18 * WEIGHTS),
        ({"finetuning_type": "full", "pure_bf16": True, "optim": "adamw_8bit"}, 6.03 * WEIGHTS),
    ],
)
def test_adapters_quantisation_and_the_optimizer_are_counted(plan, keys, expected):
    assert plan(**keys)["memory"]["weight_bytes"] == pytest.approx(expected, rel=0.001)


def test_each_stage_of_sharding_takes_less(plan):
    def taken(**keys):
        return plan("--world-size=8", finetuning_type="full", **keys)["memory"]["weight_bytes"] / WEIGHTS

    by_stage = [taken(deepspeed={"zero_optimization": {"stage": stage}}) for stage in (1, 2, 3)]
    assert by_stage == pytest.approx([4 + 12 / 8, 2 + 14 / 8, 16 / 8], abs=0.3)
    assert (taken(), taken(fsdp="full_shard")) == pytest.approx((20, 2), abs=0.01)


@pytest.mark.parametrize("host", HOSTS)
def test_a_sample_that_is_too_long_is_the_verdict_and_the_length_in_it_fits(plan, invoke, host):
    key = "sequence_len" if host == "axolotl" else "cutoff_len"
    verdict = plan("--gpu=24GB", host=host, **{key: 200_000})["verdict"]
    assert verdict.startswith("This run does not fit one GPU of 24 GB: a sample of 200,000 tokens needs about")
    assert invoke("--gpu=24GB", host=host, **{key: 200_000}).stdout.startswith("This run does not fit")
    length = int(re.search(rf"Lower `{key}` to (\d+)\.", verdict)[1])
    statuses = [invoke("--gpu=24GB", "--strict", host=host, **{key: own}).exit_code for own in (200_000, length)]
    assert (statuses, invoke("--gpu=24GB", host=host, **{key: 200_000}).exit_code) == ([2, 0], 0)


def test_weights_that_are_too_large_get_qlora_or_sharding_and_both_help(plan):
    verdict = plan("--gpu=24", finetuning_type="full")["verdict"]
    assert "cutoff_len" not in verdict
    assert "Use QLoRA, by `finetuning_type: lora` and `quantization_bit: 4`. Or shard" in verdict
    assert plan("--gpu=24", quantization_bit=4)["fits"]
    ranks = int(re.search(r"by `fsdp: full_shard` over \d+ GPUs \(`--world-size (\d+)`", verdict)[1])
    sharded = {"finetuning_type": "full", "fsdp": "full_shard"}
    fits = [plan("--gpu=24", f"--world-size={own}", **sharded)["fits"] for own in (ranks // 2, ranks)]
    assert fits == [False, True]


def test_a_micro_batch_that_cannot_be_split_is_named(plan):
    verdict = plan("--gpu=24", neftune_noise_alpha=5, per_device_train_batch_size=8)["verdict"]
    assert "a micro-batch with rows of 2,048 tokens" in verdict
    assert "use a micro-batch of 1" in verdict


def test_memory_limit_holds_on_every_gpu(plan):
    assert len({gpu["longest"] for gpu in plan(smartpad={"memory_limit": "20GB"})["gpus"][1:]}) == 1
    assert plan(smartpad={"memory_limit": "10GB"})["verdict"].startswith("This run does not fit `memory_limit`")


def test_no_remedy_is_offered_that_the_host_cannot_follow(plan):
    assert "QLoRA" not in plan(model=MIXTRAL)["verdict"]
    assert plan(model=MIXTRAL, host="axolotl", adapter="qlora", load_in_4bit=True, quantize_moe_experts=True)["fits"]
    assert plan("--gpu=8", quantization_bit=8)["verdict"].count("shard") == 0


@pytest.mark.parametrize("keys", [{"flash_attn": "disabled"}, {"host": "axolotl", "eager_attention": True}])
def test_eager_attention_holds_its_scores(plan, keys):
    assert plan("--gpu=24", **keys)["gpus"][0]["longest"] < 4096


def test_a_config_that_asks_for_ranks_is_planned_for_them(plan):
    keys = {"host": "axolotl", "adapter": None, "fsdp_config": {"offload_params": False}}
    assert (plan(**keys)["fits"], plan(**keys, dp_shard_size=8)["fits"]) == (False, True)
    assert plan(**keys, dp_shard_size=8)["gpus"] == plan("--world-size=8", **keys, dp_shard_size=8)["gpus"]


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"use_galore": True}, "`use_galore`"),
        ({"fsdp": "no_shard"}, "`fsdp`"),
        ({"deepspeed": {"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}}}, "offloading"),
        ({"model": LLAMA_8B | {"quantization_config": {"quant_method": "aqlm"}}}, "aqlm"),
        ({"model": LLAMA_8B | {"model_type": "jamba"}}, "jamba"),
        ({"model": {"model_type": "llama", "n_head": 8}}, "sizes"),
    ],
)
def test_what_cannot_be_counted_gets_no_verdict(plan, invoke, keys, why):
    assert (plan("--gpu=2", **keys)["fits"], invoke("--gpu=2", "--strict", **keys).exit_code) == (None, 0)
    assert re.search(f"There is no table by GPU: .*{why}", " ".join(invoke(**keys).stdout.split()))


def test_the_planner_promises_no_pass_below_one_sample(plan):
    """Without recomputation, one sample of 30,000 tokens would take 160 GB."""
    (short,), (long,) = (plan("--gpu=80", cutoff_len=length)["gpus"] for length in (4096, 30_000))
    assert 1 < long["modelled_speedup"] < 0.85 * short["modelled_speedup"]
