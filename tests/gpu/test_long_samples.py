"""What tiles and offloading save on torch's own allocator, and what a run leaves outside it."""

import re
from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, get_peft_model

from harness.compare import assert_same_training
from harness.gpu import runtime
from harness.gpu.clock import modelling
from harness.gpu.memory import with_capacity
from harness.models import build_model
from harness.small_gpu import counting_savings, forcing, noting_plans
from smartpad_plugin import SmartPadError, attach
from smartpad_plugin.models.saving.layers import Layers
from smartpad_plugin.models.saving.tiles import spared_bytes
from smartpad_plugin.step.ladder import Saves
from smartpad_plugin.trainer.memory.reserving import Reserving

pytestmark = pytest.mark.simulated

SHAPE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12, "num_attention_heads": 8}
SHAPE |= {"num_key_value_heads": 2, "max_position_embeddings": 2**20}
ALONE = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "gradient_checkpointing": True}
GB = 10**9


def large_model(dropout=None):
    with torch.device("cuda"):
        model = build_model(**SHAPE).bfloat16()
        config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=dropout)
        return model if dropout is None else get_peft_model(model, config)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("dropout", [None, 0.1], ids=["full tuning", "LoRA with dropout"])
def test_each_lowers_the_peak(dropout, reentrant):
    peaks = []
    with with_capacity(40 * GB, without_values=True) as state:
        model, ids = large_model(dropout).train(), torch.ones(1, 32_768, dtype=torch.long, device="cuda")
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        for saves in (Saves(), Saves(tiled=12), Saves(tiled=12, offloaded=12)):
            model.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
            with Layers(model).saving(saves), torch.autocast("cuda", torch.bfloat16):
                loss = model(ids, labels=ids).loss
            loss.backward()
            peaks.append(torch.cuda.max_memory_allocated() - held)
        inputs = 12 * ids.numel() * 1024 * 2
        assert state.most_pinned == pytest.approx(inputs, rel=0.01)
    assert peaks[1] < 0.8 * peaks[0]
    assert peaks[2] < peaks[1] - inputs * (0.4 if dropout is None else 0.75), (
        "in full tuning it moves to the last layer that runs back"
    )


@pytest.mark.parametrize("adapter", [None, {}, {"lora_dropout": 0.1}, {"use_dora": True}], ids=str)
def test_what_tiles_spare_is_bounded_closely(adapter):
    """The bound decides whether a run that has begun in tiles can do without them."""
    peaks = []
    with with_capacity(80 * GB, without_values=True), torch.device("cuda"):
        model = build_model(
            **SHAPE | {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 8192}
        ).bfloat16()
        mlp, ids = model.model.layers[0].mlp, torch.ones(1, 32_768, dtype=torch.long)
        if adapter is not None:
            model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **adapter))
        for saves in (Saves(), Saves(tiled=2)):
            torch.cuda.reset_peak_memory_stats()
            with Layers(model.train()).saving(saves), torch.autocast("cuda", torch.bfloat16):
                loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            peaks.append(torch.cuda.max_memory_allocated())
    assert 0.9 < (peaks[0] - peaks[1]) / spared_bytes(mlp, ids[..., None], 2) <= 1


def test_inputs_come_back_from_pinned_ram_as_they_went(trainer, monkeypatch):
    monkeypatch.setattr("smartpad_plugin.models.saving.offload._BLOCK_BYTES", 4096)
    stock, ours = (trainer(max_steps=2, gradient_checkpointing=True, tf32=False) for _ in range(2))
    stock.trainer.train()
    attach(ours.trainer)
    with forcing(lambda ladder: ladder.lowest), counting_savings() as counts:
        ours.trainer.train()
    assert counts["offloaded"] == 2 * len(ours.batches)
    assert_same_training(ours, stock)


@pytest.fixture
def train(trainer):
    def run(lengths, capacity, host_ram=128 * GB, **options):
        data = [{"input_ids": [3 + at % 380] * length, "labels": [5] * length} for at, length in enumerate(lengths)]
        with with_capacity(capacity, without_values=True) as state, runtime.device(host_ram=int(host_ram)), modelling():
            record = trainer(large_model(0.0), data, bf16=True, **{"max_steps": len(data), **ALONE, **options})
            record.forget_batches()
            record.trainer._get_train_sampler = lambda *_: range(len(data))
            attach(record.trainer)
            with noting_plans() as plans:
                record.trainer.train()
            return plans, torch.cuda.memory_stats()["num_ooms"], state.capacity - state.most_used

    return run


def test_longer_samples_go_only_as_far_down_as_needed_without_a_retry(train):
    plans, retries, _ = train([8000, 8000, 20_000, 40_000, 40_000, 64_000, 8000], 4 * GB)
    assert retries == 0
    assert plans[2].saves.tiled == 0
    assert (plans[4].saves.tiled > 0, plans[4].saves.offloaded) == (True, 0)
    assert 0 < plans[5].saves.offloaded < 12
    assert plans[6].saves.kept > 0


@pytest.mark.parametrize(
    ("length", "host_ram", "error"),
    [(150_000, 128 * GB, "its input in host RAM, needs"), (90_000, 0.4 * GB, "It lacks host RAM")],
    ids=["the GPU", "host RAM"],
)
def test_the_error_says_what_is_short_and_names_a_length_that_trains(train, length, host_ram, error):
    with pytest.raises(SmartPadError, match=error) as raised:
        train([length] * 2, 4 * GB, host_ram)
    longest = int(re.search(r"Lower the length limit to about (\d+)", str(raised.value))[1])
    del raised
    assert train([longest] * 2, 4 * GB, host_ram)[1] == 0
    with pytest.raises(SmartPadError):
        train([int(1.7 * longest)] * 2, 4 * GB, host_ram)


@pytest.mark.parametrize("releases", [True, False], ids=["as it is", "the control"])
def test_passes_that_keep_layers_leave_a_gigabyte_outside_torch(train, monkeypatch, releases):
    if not releases:
        monkeypatch.setattr(Reserving, "around", lambda *_: nullcontext(False))
    plans, retries, free = train(range(6000, 12_000, 1000), 8 * GB)
    assert min(plan.kept for plan in plans[1:]) > 0
    assert retries == 0
    assert (free >= GB) == releases
