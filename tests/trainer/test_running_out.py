"""Runs that do not fit as the host makes them. `harness.small_gpu` limits the CPU's memory; tests/gpu has a GPU's."""

import contextlib
import gc
import json
import re
import weakref
from collections import Counter
from functools import partial

import pytest
import torch
from accelerate.utils.memory import should_reduce_batch_size
from datasets import Dataset
from transformers import Trainer, TrainerCallback

from harness.compare import assert_same_training
from harness.models import build_model, changing
from harness.small_gpu import SmallGpu, forcing, noting_plans
from harness.watch import in_probe
from smartpad_plugin import SmartPadError, attach
from smartpad_plugin.device.memory import free_failed_pass
from smartpad_plugin.models.saving.layers import Layers
from smartpad_plugin.patching import around
from smartpad_plugin.trainer.memory import limits
from smartpad_plugin.trainer.steps.gradients import EarlierGradients

DEEP = partial(build_model, num_hidden_layers=6)
EIGHT_BY_ONE = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
ONE_BY_EIGHT = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}


@pytest.fixture
def on_gpu(trainer):
    def train(capacity=float("inf"), settings=None, model=DEEP, prepare=None, method="train", **options):
        gc.collect()
        with SmallGpu(capacity) as gpu, noting_plans(gpu) as plans:
            record = trainer(model(), **options)
            if settings is not None:
                record.forget_batches()
                attach(record.trainer, **settings)
            if prepare:
                prepare(record.trainer, gpu)
            record.result = getattr(record.trainer, method)()
        record.gpu, record.plans = gpu, plans
        return record

    return train


@pytest.mark.parametrize("foreseen", [False, True])
def test_a_micro_batch_that_does_not_fit_is_split(on_gpu, samples, said, tmp_path, foreseen):
    options = {"data": samples(32, 60, 200), **EIGHT_BY_ONE}
    stock = on_gpu(**options)
    capacity = stock.gpu.most // 3
    with pytest.raises(torch.OutOfMemoryError):
        on_gpu(capacity, **options)
    ours = on_gpu(capacity, {"checkpointing": "host", "memory_limit": capacity if foreseen else "auto"}, **options)
    assert bool(ours.gpu.refusals) == any("ran out of memory" in line for line in said) == (not foreseen)
    assert len(ours.plans) > 2 * len(stock.batches)
    assert_same_training(ours, stock)
    report = json.loads((tmp_path / "smartpad_report.json").read_text())
    assert report["real_tokens"] == stock.real_tokens
    assert report["retries"] == ours.gpu.refusals == sum("ran out of memory" in line for line in said)


def test_the_control_that_keeps_the_failed_attempts_gradients_differs(trainer, monkeypatch):
    def model():
        built, failures = build_model(), [1]

        def fail(_):
            if built.model.layers[1].mlp.up_proj.weight.grad is not None and failures and failures.pop():
                raise torch.OutOfMemoryError("CUDA out of memory.")

        changing(
            built.model.layers[0].mlp, lambda output: (output.requires_grad and output.register_hook(fail), output)[1]
        )
        return built

    stock, ours, control = trainer(), trainer(model()), trainer(model())
    zero = control.trainer.model.zero_grad
    monkeypatch.setattr(
        control.trainer.model, "zero_grad", lambda: zero() if control.trainer.state.global_step else None
    )
    stock.trainer.train()
    for record in (ours, control):
        attach(record.trainer)
        record.trainer.train()
    assert_same_training(ours, stock)
    with pytest.raises(AssertionError, match=r"loss|grad_norm"):
        assert_same_training(control, stock)


def raised_from(cause):
    error = ValueError("a kernel could not be compiled")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "is_retried"),
    [
        (RuntimeError("Triton Error [CUDA]: out of memory"), True),
        (torch.AcceleratorError("CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation'"), True),
        (RuntimeError("CUDA driver error: out of memory"), True),
        (RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB)"), True),
        (RuntimeError("HIP error: out of memory"), True),
        (RuntimeError("CUDA_ERROR_OUT_OF_MEMORY"), True),
        (RuntimeError("level_zero backend failed with error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (raised_from(RuntimeError("CUDA error: out of memory")), True),
        (RuntimeError("out of resource: shared memory, Required: 131072, Hardware limit: 101376"), False),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_step_is_retried_whoever_reports_that_memory_ran_out(trainer, said, error, is_retried):
    stock, ours, errors = trainer(max_steps=2), trainer(max_steps=2), [error]

    def fail_once(output):
        if errors and ours.trainer.state.global_step:
            raise errors.pop()
        return output

    changing(ours.trainer.model.model.norm, fail_once)
    attach(ours.trainer)
    with contextlib.nullcontext() if is_retried else pytest.raises(RuntimeError):
        ours.trainer.train()
    assert any("ran out of memory" in line for line in said) == is_retried
    if is_retried:
        stock.trainer.train()
        assert_same_training(ours, stock)


@pytest.mark.parametrize("foreseen", [False, True])
def test_a_late_sample_that_fits_only_with_checkpointing_gets_it(on_gpu, samples, foreseen):
    options = {"data": samples(24) + samples(1, 600, 600) + samples(7), **ONE_BY_EIGHT}

    def in_order(trainer, _):
        trainer._get_train_sampler = lambda *_: range(32)

    stock = on_gpu(prepare=in_order, **options)
    capacity = stock.gpu.most // 2
    ours = on_gpu(capacity, {"memory_limit": capacity} if foreseen else {}, prepare=in_order, **options)
    kept = [[each.kept for each in ours.plans if each.step == step] for step in (2, 3)]
    assert min(kept[1]) < 6
    assert set(kept[0]) == {6} or not foreseen
    assert bool(ours.gpu.refusals) != foreseen
    assert not ours.trainer.model.is_gradient_checkpointing
    assert_same_training(ours, stock)


@pytest.mark.parametrize("foreseen", [False, True])
def test_a_sample_that_cannot_fit_stops_the_run_with_its_figures(on_gpu, samples, foreseen):
    options = {"data": samples(7) + samples(1, 2000, 2000), "max_steps": 1, **ONE_BY_EIGHT}
    capacity = on_gpu(**options | {"data": samples(8, 200, 200)}).gpu.most
    with pytest.raises(SmartPadError, match="A sample of 2,000 tokens, alone and with every layer") as raised:
        on_gpu(float("inf") if foreseen else capacity, {"memory_limit": capacity} if foreseen else {}, **options)
    needed, available = (int(each.replace(",", "")) for each in re.findall(r"\d+(?:,\d{3}){2}", str(raised.value)))
    assert needed >= available == pytest.approx(capacity, rel=0 if foreseen else 0.3)
    assert "Lower the length limit" in str(raised.value)
    assert isinstance(raised.value, torch.OutOfMemoryError)


@pytest.mark.parametrize("foreseen", [False, True])
def test_an_evaluation_is_split_too(on_gpu, samples, foreseen):
    options = {
        "options": {"eval_dataset": samples(40, 200, 400)},
        "per_device_eval_batch_size": 16,
        "method": "evaluate",
    }
    stock = on_gpu(**options)
    capacity = stock.gpu.most // 5
    ours = on_gpu(capacity, {"memory_limit": capacity} if foreseen else {}, **options)
    assert bool(ours.gpu.refusals) != foreseen
    assert ours.result["eval_loss"] == pytest.approx(stock.result["eval_loss"], rel=1e-5)


def test_one_failure_does_not_hold_the_run_down_for_ever(on_gpu, samples, monkeypatch):
    """Another program takes the memory for one step."""
    monkeypatch.setattr(limits, "STEPS_TO_FORGET", 2)

    def crowd(trainer, gpu):
        def step(original, *args, **kwargs):
            gpu.capacity = 0.4 * gpu.most if trainer.state.global_step == 2 else float("inf")
            return original(*args, **kwargs)

        around(trainer, "training_step", step)

    options = {"data": samples(8, 150, 150), "max_steps": 6, "gradient_checkpointing": True, **EIGHT_BY_ONE}
    ours = on_gpu(settings={"memory_limit": "1GB"}, prepare=crowd, **options)
    work = [sum(12 - each.kept for each in ours.plans if each.step == step) for step in range(6)]
    assert ours.gpu.refusals == 1
    assert work[1] == work[5] < work[3]


def test_auto_find_batch_size_knows_the_error(on_gpu, samples):
    options = {"data": samples(1, 2000, 2000), "max_steps": 1, **ONE_BY_EIGHT}
    with pytest.raises(SmartPadError) as raised:
        on_gpu(5_000_000, {}, **options)
    assert should_reduce_batch_size(raised.value)


class Twice(Trainer):
    """From the fourth step on, as with a consistency loss after a warm-up."""

    def compute_loss(self, model, inputs, **_):
        return sum(model(**inputs).loss for _ in range(1 + (self.state.global_step >= 3)))


def test_a_call_that_no_earlier_pass_made_is_checkpointed(on_gpu, samples, monkeypatch):
    options = {"data": samples(8, 200, 200), "max_steps": 6, "cls": Twice, **EIGHT_BY_ONE}
    capacity = int(1.5 * on_gpu(**options | {"max_steps": 2}).gpu.most)
    options |= {"gradient_checkpointing": True}
    ours = on_gpu(capacity, {"memory_limit": capacity}, **options)
    kept = [each.kept for each in ours.plans]
    assert kept[2] == 6 > kept[5] > 0
    assert_same_training(ours, on_gpu(**options))
    monkeypatch.setattr(Layers, "most_calls", property(lambda _: 1.0, lambda *_: None), raising=False)
    monkeypatch.setattr(Layers, "_calls", property(lambda _: Counter(), lambda *_: None), raising=False)
    with pytest.raises(torch.OutOfMemoryError):
        on_gpu(capacity, {"memory_limit": capacity}, **options)


class Cached(Trainer):
    def compute_loss(self, model, inputs, **_):
        start, rest = inputs["input_ids"].split([4, inputs["input_ids"].shape[1] - 4], dim=1)
        return model(rest, past_key_values=model(start, use_cache=True).past_key_values, labels=rest).loss


def test_an_unknown_loss_gets_no_checkpointing_that_it_has_not_asked_for(on_gpu, monkeypatch):
    stock = on_gpu(cls=Cached)
    with forcing(lambda ladder: ladder.lowest):
        assert_same_training(on_gpu(settings={"memory_limit": "1GB"}, cls=Cached), stock)
    monkeypatch.setattr("smartpad_plugin.planning.step_rules._for_memory", lambda *_: iter(()))
    with pytest.raises(AssertionError, match=r"loss|grad_norm"), forcing(lambda ladder: ladder.lowest):
        assert_same_training(on_gpu(settings={"memory_limit": "1GB"}, cls=Cached), stock)


@pytest.mark.parametrize("source", ["a stream's end", "a callback"])
@pytest.mark.parametrize("restores", [True, False], ids=["as it is", "the control"])
def test_a_retry_keeps_the_gradient_that_the_step_began_with(trainer, samples, monkeypatch, source, restores):
    def make():
        data = Dataset.from_list(samples(20)).to_iterable_dataset() if source == "a stream's end" else None
        record = trainer(data=data, max_steps=3)

        def decay(*_, **__):
            record.trainer.model.model.norm.weight.square().sum().backward()

        if source == "a callback":
            record.trainer.add_callback(type("Decays", (TrainerCallback,), {"on_step_begin": decay}))
        return record

    stock, ours, failures = make(), make(), [torch.OutOfMemoryError("CUDA out of memory.")]

    def fail_once(output):
        is_first_pass = ours.steps.count(ours.trainer.state.global_step) == (3 if source == "a stream's end" else 1)
        if failures and is_first_pass and ours.trainer.model.model.norm.weight.grad is not None:
            raise failures.pop()
        return output

    changing(ours.trainer.model.model.norm, fail_once)
    if not restores:
        monkeypatch.setattr(EarlierGradients, "keep", lambda _: True)
    stock.trainer.train()
    attach(ours.trainer)
    ours.trainer.train()
    assert not failures
    with contextlib.nullcontext() if restores else pytest.raises(AssertionError, match=r"loss|grad_norm"):
        assert_same_training(ours, stock)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("failing", [0, 5, 11], ids=["with a gradient", "without one", "in the rehearsal"])
def test_a_probe_that_runs_out_of_memory_lets_go_of_it(trainer, failing, checkpointing):
    """Without the garbage collector's own runs, whose timing would decide."""
    stock, ours = (trainer(max_steps=1, gradient_checkpointing=checkpointing) for _ in range(2))
    probed, alive = [], []

    def fail(output):
        if not in_probe():
            alive.append(probed[failing]() is not None)
            return output
        probed.append(weakref.ref(output))
        if len(probed) == failing + 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return output

    changing(ours.trainer.model.model.norm, fail)
    attach(ours.trainer)
    stock.trainer.train()
    gc.disable()
    try:
        ours.trainer.train()
    finally:
        gc.enable()
    assert alive == [False] * len(ours.batches)
    assert_same_training(ours, stock)


def test_so_does_one_that_runs_out_while_it_computes_a_layer_again(trainer):
    ours, probed, alive = trainer(max_steps=1, gradient_checkpointing=True), [], []

    def follow(output):
        if not in_probe():
            alive.append(any(tensor() is not None for tensor in probed))
        elif output.requires_grad:
            probed.append(weakref.ref(output))
        return output

    def fail(output):
        if in_probe() and torch._C._current_graph_task_id() >= 0:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return output

    changing(ours.trainer.model.model.layers[0], follow)
    changing(ours.trainer.model.model.layers[1].mlp.up_proj, fail)
    attach(ours.trainer)
    gc.disable()
    try:
        ours.trainer.train()
    finally:
        gc.enable()
    assert probed
    assert alive == [False] * len(alive)


def test_a_cycle_that_only_a_dead_graph_holds_is_freed_before_the_retry():
    def failed_pass():
        inner = [torch.ones(3)]
        inner.append(inner)
        with torch.autograd.graph.saved_tensors_hooks(lambda _: inner, lambda _: torch.ones(1)):
            outer = [torch.ones(1, requires_grad=True).exp() + 1]
        outer.append(outer)
        return weakref.ref(inner[0])

    tensor = failed_pass()
    gc.collect()
    assert tensor() is not None, "the control"
    tensor = failed_pass()
    free_failed_pass()
    assert tensor() is None


def test_gradients_that_are_views_of_one_buffer_stay_so():
    layer, buffer = torch.nn.Linear(3, 1), torch.arange(4.0)
    layer.weight.grad, layer.bias.grad = buffer[:3].view(1, 3), buffer[3:]
    earlier = EarlierGradients(layer)
    assert earlier.keep()
    layer(torch.ones(3)).backward()
    earlier.restore()
    layer(torch.ones(3)).backward()
    assert buffer.tolist() == [1, 2, 3, 4]
