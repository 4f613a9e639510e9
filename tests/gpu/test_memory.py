"""The memory plan on torch's own CUDA allocator."""

import json
from types import SimpleNamespace

import pytest
import torch

from harness.compare import assert_close_in_bf16, assert_same_training
from harness.gpu.memory import release, with_capacity
from harness.models import build_model, changing
from harness.small_gpu import noting_plans
from smartpad_plugin import attach
from smartpad_plugin.device.memory import DeviceMemory
from smartpad_plugin.patching import around
from smartpad_plugin.trainer.memory import limits, readings

ONE_BY_EIGHT = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "gradient_checkpointing": True}
ONE_BY_EIGHT |= {"tf32": False}


@pytest.fixture
def train(trainer, samples, monkeypatch):
    """Tensors may take `room` bytes beyond what is held now."""

    def run(room=10**9, prepare=None, settings=None, **options):
        options = {"data": samples(56), "max_steps": 7, **ONE_BY_EIGHT, **options}
        stock, ours = trainer(**options), trainer(**options)
        stock.trainer.train()
        ours.held = torch.cuda.memory_allocated()
        monkeypatch.setattr(DeviceMemory, "capacity", lambda _: ours.held + limits.OUTSIDE_TORCH + room)
        attach(ours.trainer, **settings or {})
        if prepare:
            prepare(ours.trainer)
        with noting_plans() as ours.plans:
            ours.trainer.train()
        assert_same_training(ours, stock)
        return ours

    return run


def passes_in(record, step):
    return [plan for plan in record.plans if plan.step == step]


def test_passes_grow_and_keep_every_layer_where_memory_allows(train, tmp_path, monkeypatch):
    released = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: released.append(len(list(tmp_path.glob("checkpoint-*")))))
    ours = train(save_strategy="steps", save_steps=6, prepare=lambda _: released.clear())
    assert [plan.kept for plan in passes_in(ours, 6)] == [2]
    assert len(passes_in(ours, 0)) > 3
    assert released[-2:] == [2, 2], "before each of the two checkpoints"
    state = json.loads((tmp_path / "checkpoint-6" / "trainer_state.json").read_text())["stateful_callbacks"]
    assert state["smartpad"]["budget"]["floor"] == 64


def test_a_state_that_is_made_within_the_first_steps_last_pass_is_counted(train):
    """As DeepSpeed makes Adam's. It takes most of what was free."""
    state = []

    def prepare(trainer):
        def step(original, *args, **kwargs):
            result = original(*args, **kwargs)
            if trainer.accelerator.sync_gradients and not state:
                state.append(torch.empty(91_500_000, dtype=torch.uint8, device="cuda"))
            return result

        around(trainer.accelerator, "backward", step)

    ours = train(100_000_000, prepare)
    assert 1 < len(passes_in(ours, 6)) < 8


@pytest.mark.parametrize("steps", [range(4, 7), [3]], ids=["from then on", "once"])
def test_a_peak_above_the_prediction_corrects_it_for_a_while(train, monkeypatch, steps):
    """A kernel takes a workspace that no count shows."""
    monkeypatch.setattr(readings, "STEPS_TO_FORGET", 3)

    def prepare(trainer):
        def take(output):
            torch.empty(8_000_000 * (trainer.state.global_step in steps), device="cuda")
            return output

        torch.cuda.reset_peak_memory_stats()
        changing(trainer.model.model.norm, take)

    ours = train(prepare=prepare)
    predicted = {plan.step: plan.predicted - ours.held for plan in ours.plans}
    assert predicted[2] < 32e6 < predicted[5] < 64e6
    assert (predicted[6] > 32e6) == (len(steps) > 1)


def test_a_workspace_below_an_earlier_peak_is_found_in_time(train, monkeypatch):
    monkeypatch.setattr(readings, "STEPS_BETWEEN_READINGS", 5)

    def prepare(trainer):
        def take(output):
            torch.empty(8_000_000 * (trainer.state.global_step >= 4), device="cuda")
            return output

        torch.empty(10**8, device="cuda")
        changing(trainer.model.model.norm, take)

    ours = train(prepare=prepare, data=[{"input_ids": [5] * 40, "labels": [5] * 40}] * 8)
    predicted = {plan.step: plan.predicted - ours.held for plan in ours.plans}
    assert predicted[5] < 32e6 < predicted[6]


@pytest.mark.simulated
def test_the_float32_sum_of_a_second_chunk_is_foreseen(trainer):
    """The samples of the last step are just too long for one chunk."""
    rows, peaks = [[*range(at, at + 150 + 15 * (at >= 16))] for at in range(20)], []
    data = [{"input_ids": ids, "labels": ids} for ids in rows]
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "max_steps": 5}
    with with_capacity(40e9, without_values=True):
        with torch.device("cuda"):
            model = build_model(vocab_size=128_256, hidden_size=2048, num_attention_heads=16).bfloat16()
        ours = trainer(model, data, **options)
        ours.trainer._get_train_sampler = lambda *_: range(len(data))
        attach(ours.trainer, tokens_per_pass=4096)
        note_peaks(ours.trainer, peaks)
        with noting_plans() as plans:
            ours.trainer.train()
    assert peaks[-1] > peaks[-2] + 4e8
    assert peaks[-1] <= plans[-1].predicted


def note_peaks(trainer, peaks):
    def measuring(original, *args, **kwargs):
        torch.cuda.reset_peak_memory_stats()
        loss = original(*args, **kwargs)
        peaks.append(torch.cuda.max_memory_allocated())
        return loss

    around(trainer.accelerator, "backward", measuring)


@pytest.mark.parametrize("profiled", [False, True], ids=["by the allocator's history", "while a profiler has that"])
def test_the_peak_is_as_foreseen(trainer, samples, profiled):
    release()  # What earlier tests left could be freed within a pass, and would then hide part of its peak.
    options = {"data": samples(32, 100, 200), "max_steps": 4, "bf16": True, **ONE_BY_EIGHT}
    stock, ours = (trainer(build_model(num_hidden_layers=4, hidden_size=96), **options) for _ in range(2))
    stock.trainer.train()
    attach(ours.trainer, tokens_per_pass=512)
    note_peaks(ours.trainer, peaks := [])
    torch.cuda.memory._record_memory_history("all" if profiled else None, context=None)
    try:
        with noting_plans() as plans:
            ours.trainer.train()
        events = torch.cuda.memory._snapshot()["device_traces"][0]
    finally:
        torch.cuda.memory._record_memory_history(None)
    assert (len(events) > 10_000) == profiled
    assert plans[-1].kept == 4
    resting = torch.cuda.memory_allocated()
    shares = [
        (peak - resting) / (plan.predicted - resting) for plan, peak in zip(plans, peaks, strict=True) if plan.step
    ]
    assert 0.7 < min(shares) <= max(shares) <= 1
    assert_close_in_bf16(ours, stock)


def test_torchs_peaks_stay_true(trainer, monkeypatch):
    """Hosts log them. Here both are reached before the training, as when a model is loaded."""
    ours = trainer(max_steps=2, **ONE_BY_EIGHT)
    torch.empty(10**8, device="cuda")
    torch.cuda.empty_cache()
    before = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    attach(ours.trainer)
    with noting_plans() as plans:
        ours.trainer.train()
    assert plans[-1].predicted < before[0]
    assert (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()) == before


NPU_CALLS = "mem_get_info memory_allocated memory_reserved max_memory_allocated empty_cache synchronize current_device"


@pytest.mark.parametrize("lacking", [None, "mem_get_info", "max_memory_allocated"])
def test_another_accelerator_is_planned_for_if_it_has_the_calls(trainer, monkeypatch, lacking):
    """Some of CUDA's calls stand in for those of `torch.npu`, without the history and the process's share."""
    calls = {name: getattr(torch.cuda, name) for name in NPU_CALLS.split() if name != lacking}
    stock, ours = (trainer(max_steps=3, **ONE_BY_EIGHT) for _ in range(2))
    stock.trainer.train()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "get_device_module", lambda _: SimpleNamespace(**calls))
        attach(ours.trainer)
    monkeypatch.setattr(DeviceMemory, "can_trace", lambda _: False)
    with noting_plans() as plans:
        ours.trainer.train()
    assert ours.flattened
    assert [plan.kept for plan in plans[-1:]] == ([] if lacking else [2])
    assert_same_training(ours, stock)


def test_a_step_that_the_allocator_refuses_is_redone(trainer, samples, said):
    def exhaust(gradient):
        if gradient.shape[1] > 200:
            torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")

    def watch(output):
        if output.requires_grad:
            output.register_hook(exhaust)
        return output

    stock, ours = (trainer(data=samples(16), max_steps=2, **ONE_BY_EIGHT) for _ in range(2))
    stock.trainer.train()
    changing(ours.trainer.model.model.layers[0].mlp, watch)
    attach(ours.trainer, tokens_per_pass=4096)
    ours.trainer.train()
    assert any("ran out of memory" in line for line in said)
    assert not torch._C._cuda_isHistoryEnabled()
    assert_same_training(ours, stock)
