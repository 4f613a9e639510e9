"""`fp8: true` in the stock host, with torchao's real layers. `harness.fp8` says what stands in for the GPU."""

import math

import pytest
import torch

from harness.data import instructions
from harness.engine import standing_in_for_the_engine
from harness.fp8 import MISALIGNED, cuda_shape_rule
from harness.models import save_model
from smartpad_plugin import ConfigError
from smartpad_plugin.inspection.precision import fp8_layers

ENGINE = {"fp8_backend": "te"}
STAGES = {
    "sft": {},
    "lora": {"lora": True, "llamafactory": {"lora_rank": 16}},
    "pt": {"stage": "pt", "max_length": 100},
    "dpo": {"stage": "dpo"},
    "kto": {"stage": "kto"},
    "rm": {"stage": "rm"},
    "images": {"stage": "vision", "llamafactory": {"freeze_vision_tower": False}},
}


@pytest.fixture
def train(job):
    def run(keys=(), **options):
        with cuda_shape_rule() as checked:
            ours = job(keys={"fp8": True, **dict(keys)}, micro_batch=3, steps=2, learning_rate=0.005, **options).run()
        return ours, checked

    return run


@pytest.mark.parametrize("name", STAGES)
def test_the_key_alone_trains_through_float8_layers(train, said, name):
    ours, checked = train(**STAGES[name])
    assert checked
    assert [math.isfinite(loss) for loss in ours.logged("loss")] == [True, True]
    assert [fp8.recipe for _, fp8 in fp8_layers(ours.trainer.model)] == ["rowwise"] * 14
    assert "INFO smartpad: 14 layers are FP8" in said
    assert any("smartpad has fixed that" in line for line in said)
    assert ["Set `torch_compile: true`" in line for line in said if line.startswith("WARNING") and "FP8" in line] == [
        True
    ]
    if name == "dpo":
        assert ours.logged("loss")[0] == pytest.approx(math.log(2), abs=1e-3)


def test_a_compiled_model_gets_no_warning(train, said):
    with torch._dynamo.config.patch(disable=True):
        assert train({"torch_compile": True, "torch_compile_backend": "eager"})[1]
    assert not any(line.startswith("WARNING") and "FP8" in line for line in said)


def test_the_stock_host_converts_nothing(train):
    ours, checked = train(stock=True)
    assert (checked, list(fp8_layers(ours.trainer.model))) == ([], [])


def test_the_control_without_alignment_fails(train):
    with pytest.raises(RuntimeError, match=MISALIGNED):
        train({"pad_to_multiple_of": 1})


def test_experts_and_routers_stay_out(train, tmp_path):
    shape = {"model_type": "qwen2_moe", "num_experts": 16, "moe_intermediate_size": 16}
    model = save_model(tmp_path / "moe", [{"text": "some words"}], shared_expert_intermediate_size=16, **shape)
    names = [name for name, _ in fp8_layers(train(model=model)[0].trainer.model)]
    assert len(names) == 8
    assert all("self_attn" in name for name in names)


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({"fp8_backend": "te"}, "pip install 'transformer-engine"),
        ({"fp8_backend": "te", "finetuning_type": "lora"}, "Set `fp8_backend: torchao`"),
        ({"fp16": True}, "Set `bf16`"),
    ],
)
def test_where_it_cannot_work_the_run_goes_on_or_strict_stops_it(train, said, keys, remedy):
    ours, checked = train(keys)
    assert (len(ours.logged("loss")), checked) == (2, [])
    assert [remedy in line for line in said if line.startswith("WARNING") and "FP8" in line] == [True]
    with pytest.raises(ConfigError, match=remedy):
        train({**keys, "smartpad": {"strict": True}})


@pytest.fixture
def engine():
    """`harness.engine` says what stands in for the GPU."""
    with standing_in_for_the_engine() as calls:
        yield calls


def test_transformer_engine_trains_every_weight_in_fp8(train, engine):
    ours, _ = train(ENGINE)
    assert set(engine) == {True}
    assert ours.flattened
    assert optimised(ours.trainer)


def optimised(trainer):
    held = {id(weight) for group in trainer.optimizer.param_groups for weight in group["params"]}
    return all(id(weight) in held for weight in trainer.model.parameters())


@pytest.mark.parametrize("fault", ["unties the output layer", "outside FP8"])
def test_what_transformer_engine_would_train_wrongly_goes_on_without_fp8(
    train, engine, said, tmp_path, monkeypatch, fault
):
    tied = fault.startswith("unties")
    options = {
        "model": save_model(tmp_path / "tied", instructions(43), tie_word_embeddings=tied),
        "checkpointing": not tied,
    }
    ours, _ = train(ENGINE, **options)
    assert (engine, ours.trainer.accelerator.fp8_enabled, optimised(ours.trainer)) == ([], False, True)
    assert [fault in line for line in said if line.startswith("WARNING") and "FP8" in line] == [True]

    monkeypatch.setattr("smartpad_llamafactory.fp8.engine_faults", lambda _: ())
    control, _ = train(ENGINE, **options)
    assert (optimised(control.trainer), all(engine)) == (not tied, tied)
