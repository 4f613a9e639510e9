"""Each stage of the real host, with torchao's float8 layers. `harness.fp8` says what stands in for the GPU.

Micro-batches have three rows, so that the row count cannot make up for a misaligned length.
"""

import math

import pytest

from harness.fp8 import MISALIGNED, cuda_shape_rule, to_float8
from harness.hosts import HOST

NO_HEADS = {"smartpad": {"head_alignment": False}}
ROWS = {"smartpad": {"head_alignment": False, "batching": "host"}}

STAGES = {
    "sft": {},
    "sft in rows": {"keys": ROWS},
    "sft regrouped": {"keys": {"smartpad": {"head_alignment": False, "batching": "regroup"}}},
    "sft with LoRA": {"lora": True},
    "dpo": {"stage": "dpo"},
    "dpo in rows": {"stage": "dpo", "keys": ROWS},
    "kto": {"stage": "kto"},
    "orpo": {"stage": "dpo", "llamafactory": {"pref_loss": "orpo"}} if HOST == "llamafactory" else {"stage": "orpo"},
    "rm": {"stage": "rm", "max_length": 250},
    "streaming": {"keys": {**NO_HEADS, "streaming": True}, "llamafactory": {"dataloader_num_workers": 1}},
    "multimodal": {"stage": "vision"},
}
STAGES |= {
    "llamafactory": {
        "pt": {"stage": "pt", "keys": {**NO_HEADS, "packing": False}},
        "pt in blocks": {"stage": "pt", "max_length": 100},
        "packing": {"keys": {**NO_HEADS, "packing": True}, "max_length": 232},
        "neat packing": {"keys": {**NO_HEADS, "neat_packing": True}, "max_length": 234},
    },
    "axolotl": {
        "sample_packing": {"axolotl": {"sample_packing": True}, "max_length": 250},
        "batch_flattening": {"axolotl": {"batch_flattening": True}},
        "pad_to_sequence_len": {"axolotl": {"pad_to_sequence_len": True}, "max_length": 250},
        "no pad_to_sequence_len": {"axolotl": {"pad_to_sequence_len": False}, "keys": ROWS},
        "pretraining": {"stage": "stream", "max_length": 100},
        "packed pretraining": {"stage": "stream", "max_length": 100, "axolotl": {"sample_packing": True}},
        "grpo": {"stage": "grpo"},
    },
}[HOST]


@pytest.fixture
def in_fp8(job, monkeypatch):
    def train(**options):
        if "batch_flattening" in options.get("axolotl", {}):
            # Axolotl allows it only with attention kernels that need a GPU. SDPA stands in for them.
            monkeypatch.setattr("axolotl.utils.schemas.config.AxolotlInputConfig.attn_supports_packing", True)
        options = {"keys": NO_HEADS, "micro_batch": 3, "steps": 2, "learning_rate": 0.005, **options}
        with cuda_shape_rule() as checked:
            record = job(**options).run(lambda trainer: to_float8(trainer.model))
        assert checked
        return record

    return train


@pytest.mark.parametrize("name", STAGES)
def test_every_stage_passes_forward_and_backward_in_fp8(in_fp8, said, name):
    record = in_fp8(**STAGES[name])
    assert [math.isfinite(loss) for loss in record.logged("loss")] == [True, True]
    assert {length % 16 for length in record.layer_lengths} == {0}
    assert "INFO smartpad: pad_to_multiple_of = 16" in said  # Axolotl's own 64 would pass the line above.


@pytest.mark.parametrize("name", ["sft"] if HOST == "llamafactory" else ["batch_flattening", "dpo"])
def test_the_stock_hosts_batches_fail(in_fp8, name):
    with pytest.raises(RuntimeError, match=MISALIGNED):
        in_fp8(**STAGES[name], stock=True)


@pytest.mark.parametrize("name", ["kto", "orpo", "multimodal"])
def test_aligning_leaves_the_loss_as_it_was(job, said, name):
    options = {"micro_batch": 3, "steps": 2, "learning_rate": 0.005, **STAGES[name]}
    ours, stock = job(**options, keys={"pad_to_multiple_of": 40}).run(), job(**options, stock=True).run()
    assert {length % 40 for length in ours.layer_lengths} == {0} != {length % 40 for length in stock.layer_lengths}
    assert "INFO smartpad: pad_to_multiple_of = 40" in said
    assert ours.logged("loss") == pytest.approx(stock.logged("loss"), rel=1e-4)


def test_a_setting_that_crashes_the_stock_host_trains(job):
    if HOST == "llamafactory":
        options, crash = {"keys": {"neat_packing": True}, "max_length": 234}, RuntimeError
    else:
        options, crash = {"stage": "dpo", "keys": {"pad_to_multiple_of": 16}}, KeyError
    with pytest.raises(crash):
        job(**options, stock=True).run()
    ours = job(**options).run()
    assert len(ours.logged("loss")) == 3
    assert {length % 8 for length in ours.layer_lengths} == {0}


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_evaluation_is_aligned(job, said, stage):
    keys = {"pad_to_multiple_of": 40}
    ours, stock = (job(stage, steps=1, evaluate=True, **side).run() for side in ({"keys": keys}, {"stock": True}))
    assert {batch["input_ids"].shape[1] % 40 for batch in ours.eval_layer_batches} == {0}
    assert "INFO smartpad: pad_to_multiple_of = 40" in said
    assert ours.logged("eval_loss") == pytest.approx(stock.logged("eval_loss"), rel=1e-4)


def test_a_degree_that_cannot_work_stops_before_the_model_loads(job, model_folder):
    model = model_folder(num_attention_heads=28, num_key_value_heads=4)
    degree = {"llamafactory": {"sequence_parallel_size": 8, "smartpad": {"strict": True}}}
    degree["axolotl"] = {"context_parallel": {"size": 8, "backend": "ulysses"}}
    problem = r"does not divide the 28 attention heads.*degrees here: 1, 2, 4"
    with pytest.raises(ValueError, match=problem if HOST == "axolotl" else "1 does not split into groups of 8"):
        job(model=model, **degree).run()


def test_fp8_that_is_not_in_effect_is_warned_of(job, said):
    def drop_fp8(trainer):
        assert not trainer.accelerator.fp8_enabled

    wanted = {"llamafactory": {"fp8": True, "fp8_backend": "msamp"}}
    launcher = {"ACCELERATE_MIXED_PRECISION": "fp8"} if HOST == "axolotl" else {}
    job(steps=1, variables=launcher, **wanted).run(drop_fp8)
    assert any(line.startswith("WARNING") and "FP8" in line and "in effect" in line for line in said)
