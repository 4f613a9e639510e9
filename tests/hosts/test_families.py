"""Hybrids, and vision-language models on plain text, in the real host. `make test-sweep` runs every combination."""

import os
from dataclasses import replace
from functools import cache
from itertools import product

import pytest

from harness.compare import assert_same_training
from harness.families import HYBRIDS, TEMPLATES, save_family
from harness.hosts import HOST

pytestmark = pytest.mark.usefixtures("reference_kernels")

# For these, a host's choice of all linear layers includes some that PEFT refuses.
TARGETS = {family: ["in_proj", "q_proj"] for family in ("nemotron_h", "granitemoehybrid", "falcon_h1", "mamba2")}
TARGETS |= {family: ["q_proj", "up_proj"] for family in ("qwen2_vl", "qwen2_5_vl")}
TARGETS["gemma4"] = ["per_layer_projection", "per_layer_input_gate"]
DAILY = [("qwen3_5", "full", 4), ("qwen3_5", "lora", 1), ("gemma3", "lora", 4)]
CASES = list(product([*TEMPLATES, *HYBRIDS], ["full", "lora"], [1, 4])) if os.environ.get("SMARTPAD_SWEEP") else DAILY


@pytest.fixture(scope="module")
def make(job, tmp_path_factory):
    model = cache(lambda family: save_family(tmp_path_factory.mktemp("family"), family))

    def make_job(family, tuning, size, stage="sft", **options):
        options = {"micro_batch": size, "accumulation": 8 // size, "steps": 2, "learning_rate": 0.01, **options}
        own = {"template": TEMPLATES.get(family, "chatml")}
        if family in TARGETS:
            own["lora_target"] = ",".join(TARGETS[family])
            options["axolotl"] = {"lora_target_linear": False, "lora_target_modules": TARGETS[family]}
        if family == "mamba2":
            options["axolotl"]["attn_implementation"] = "eager"
        return job(stage, model=model(family), lora=tuning == "lora", llamafactory=own, **options)

    return make_job


def both(job):
    return job.run(), replace(job, stock=True, folder=job.folder / "stock").run()


@pytest.mark.parametrize(("family", "tuning", "size"), CASES)
def test_the_training_is_the_stock_hosts(make, said, family, tuning, size):
    declined = (family, HOST) == ("nemotron_h", "llamafactory")  # Without its kernels, in that host's transformers.
    keys = {"smartpad": {"tokens_per_pass": "auto" if declined else 4096}}
    ours, host = both(make(family, tuning, size, checkpointing=tuning == "lora", keys=keys))
    if declined:
        assert any("batching = host" in line and "not causal" in line for line in said)
    else:
        assert [len(batch["input_ids"]) for batch in ours.layer_batches] == [1, 1]
        assert ours.padding < 0.03
    assert_same_training(ours, host)


def test_dpo_with_evaluation(make):
    ours, host = both(make("qwen3_5", "lora", 2, "dpo", evaluate=True))
    assert ours.flattened
    assert_same_training(ours, host)


def test_the_control_with_a_leaking_state_fails(make, leak_state):
    leak_state(unnoticed=True)
    ours, host = both(make("qwen3_5", "full", 4))
    with pytest.raises(AssertionError, match="loss"):
        assert_same_training(ours, host)
