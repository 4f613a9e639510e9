"""Runs that do not fit as the host makes them. `harness.card` stands in for a card's memory."""

import contextlib
import gc
import json
import re
from collections import Counter
from functools import partial

import pytest
import torch
from accelerate.utils.memory import should_reduce_batch_size
from transformers import Trainer

from harness.card import SmallCard, noting_plans
from harness.compare import assert_same_training
from harness.models import build_model, changing
from smartpad_plugin import SmartPadError, attach
from smartpad_plugin.models.checkpoints import Layers
from smartpad_plugin.seams import around
from smartpad_plugin.trainer.memory import planning, room

DEEP = partial(build_model, num_hidden_layers=6)
EIGHT_BY_ONE = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
ONE_BY_EIGHT = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}


@pytest.fixture
def on_card(trainer):
    def train(capacity=float("inf"), settings=None, model=DEEP, prepare=None, method="train", **options):
        gc.collect()
        with SmallCard(capacity) as card, noting_plans(card) as plans:
            record = trainer(model(), **options)
            if settings is not None:
                record.forget_batches()
                attach(record.trainer, **settings)
            if prepare:
                prepare(record.trainer, card)
            record.result = getattr(record.trainer, method)()
        record.card, record.plans = card, plans
        return record

    return train


@pytest.mark.parametrize("foreseen", [False, True])
def test_a_micro_batch_that_does_not_fit_is_split(on_card, samples, said, tmp_path, foreseen):
    options = {"data": samples(32, 60, 200), **EIGHT_BY_ONE}
    stock = on_card(**options)
    capacity = stock.card.most // 3
    with pytest.raises(torch.OutOfMemoryError):
        on_card(capacity, **options)
    ours = on_card(capacity, {"memory_limit": capacity} if foreseen else {}, **options)
    assert bool(ours.card.refusals) == any("ran out of memory" in line for line in said) == (not foreseen)
    assert len(ours.plans) > 2 * len(stock.batches)
    assert_same_training(ours, stock)
    assert json.loads((tmp_path / "smartpad_report.json").read_text())["real_tokens"] == stock.real_tokens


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


@pytest.mark.parametrize("foreseen", [False, True])
def test_a_late_sample_that_fits_only_with_checkpointing_gets_it(on_card, samples, foreseen):
    options = {"data": samples(24) + samples(1, 600, 600) + samples(7), **ONE_BY_EIGHT}

    def in_order(trainer, _):
        trainer._get_train_sampler = lambda *_: range(32)

    stock = on_card(prepare=in_order, **options)
    capacity = stock.card.most // 2
    ours = on_card(capacity, {"memory_limit": capacity} if foreseen else {}, prepare=in_order, **options)
    kept = [[each.kept for each in ours.plans if each.step == step] for step in (2, 3)]
    assert min(kept[1]) < 6
    assert set(kept[0]) == {6} or not foreseen
    assert bool(ours.card.refusals) != foreseen
    assert not ours.trainer.model.is_gradient_checkpointing
    assert_same_training(ours, stock)


@pytest.mark.parametrize("foreseen", [False, True])
def test_a_sample_that_cannot_fit_stops_the_run_with_its_figures(on_card, samples, foreseen):
    options = {"data": samples(7) + samples(1, 2000, 2000), "max_steps": 1, **ONE_BY_EIGHT}
    capacity = on_card(**options | {"data": samples(8, 200, 200)}).card.most
    with pytest.raises(SmartPadError, match="A sample of 2,000 tokens, alone and with every layer") as raised:
        on_card(float("inf") if foreseen else capacity, {"memory_limit": capacity} if foreseen else {}, **options)
    needed, available = (int(each.replace(",", "")) for each in re.findall(r"\d+(?:,\d{3}){2}", str(raised.value)))
    assert needed >= available == pytest.approx(capacity, rel=0 if foreseen else 0.3)
    assert "Lower the length limit" in str(raised.value)
    assert isinstance(raised.value, torch.OutOfMemoryError)


@pytest.mark.parametrize("foreseen", [False, True])
def test_an_evaluation_is_split_too(on_card, samples, foreseen):
    options = {
        "options": {"eval_dataset": samples(40, 200, 400)},
        "per_device_eval_batch_size": 16,
        "method": "evaluate",
    }
    stock = on_card(**options)
    capacity = stock.card.most // 5
    ours = on_card(capacity, {"memory_limit": capacity} if foreseen else {}, **options)
    assert bool(ours.card.refusals) != foreseen
    assert ours.result["eval_loss"] == pytest.approx(stock.result["eval_loss"], rel=1e-5)


def test_one_failure_does_not_hold_the_run_down_for_ever(on_card, samples, monkeypatch):
    """Another program takes the memory for one step."""
    monkeypatch.setattr(room, "STEPS_TO_FORGET", 2)

    def crowd(trainer, card):
        def step(original, *args, **kwargs):
            card.capacity = 0.4 * card.most if trainer.state.global_step == 2 else float("inf")
            return original(*args, **kwargs)

        around(trainer, "training_step", step)

    options = {"data": samples(8, 150, 150), "max_steps": 6, "gradient_checkpointing": True, **EIGHT_BY_ONE}
    ours = on_card(settings={"memory_limit": "1GB"}, prepare=crowd, **options)
    work = [sum(12 - each.kept for each in ours.plans if each.step == step) for step in range(6)]
    assert ours.card.refusals == 1
    assert work[1] == work[5] < work[3]


class Allocator:
    """Stands in for CUDA's, over real tensors. A pass takes one second."""

    def __init__(self, tensors, record, capacity):
        self.tensors, self.record, self.total, self.released = tensors, record, capacity, []
        self.following = contextlib.nullcontext

    def capacity(self):
        return self.total

    def held(self):
        return self.tensors.held

    def peak(self):
        return self.tensors.most

    def reset_peak(self):
        self.tensors.most = self.tensors.held

    def now(self):
        return len(self.record.batches)

    def release(self):
        self.released.append(self.record.trainer.state.global_step)


@pytest.fixture
def with_allocator(trainer, samples, monkeypatch):
    def train(capacity, prepare=None, **options):
        options = {"data": samples(112), "max_steps": 7, "gradient_checkpointing": True, **options}
        options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 16}
        stock = trainer(**options)
        stock.trainer.train()
        with SmallCard(capacity) as tensors, noting_plans() as plans:
            ours = trainer(**options)
            card = Allocator(tensors, ours, capacity)
            monkeypatch.setattr("smartpad_plugin.trainer.memory.planning.card_of", lambda _: card)
            attach(ours.trainer)
            if prepare:
                prepare(ours.trainer)
            ours.trainer.train()
        assert_same_training(ours, stock)
        return card, plans

    return train


@pytest.mark.parametrize(("capacity", "fewest", "most"), [(10**9, 1, 1), (3_500_000, 2, 6)])
def test_on_a_card_passes_grow_and_keep_layers_as_far_as_memory_allows(
    with_allocator, tmp_path, capacity, fewest, most
):
    card, plans = with_allocator(capacity, save_strategy="steps", save_steps=6)
    first, last = ([each for each in plans if each.step == step] for step in (0, 6))
    assert fewest <= len(last) <= most < len(first)
    assert card.tensors.refusals == 0
    assert ({each.kept for each in last} == {2}) == (fewest == 1)
    assert card.released == [6, 7]
    state = json.loads((tmp_path / "checkpoint-6" / "trainer_state.json").read_text())["stateful_callbacks"]
    assert state["smartpad"]["budget"]["target"] > state["smartpad"]["budget"]["floor"] == 64


def test_a_state_that_is_made_within_the_first_steps_last_pass_is_counted(with_allocator):
    """As DeepSpeed makes Adam's. It takes most of what was free."""
    state = []

    def prepare(trainer):
        def step(original, *args, **kwargs):
            result = original(*args, **kwargs)
            if trainer.accelerator.sync_gradients and not state:
                state.append(torch.zeros(91_500_000, dtype=torch.uint8))
            return result

        around(trainer.accelerator, "backward", step)

    card, plans = with_allocator(100_000_000, prepare)
    assert card.tensors.refusals == 0
    assert 1 < sum(each.step == 6 for each in plans) < 16


@pytest.mark.parametrize("steps", [range(4, 7), [3]], ids=["from then on", "once"])
def test_a_peak_above_the_prediction_corrects_it_for_a_while(with_allocator, monkeypatch, steps):
    """A kernel takes a workspace that no count shows."""
    monkeypatch.setattr(planning, "STEPS_TO_FORGET", 3)

    def prepare(trainer):
        def take(output):
            torch.zeros(8_000_000 * (trainer.state.global_step in steps))
            return output

        changing(trainer.model.model.norm, take)

    _, plans = with_allocator(10**9, prepare)
    predicted = {each.step: each.predicted for each in plans}
    assert predicted[2] < 32e6 < predicted[5] < 64e6
    assert (predicted[6] > 32e6) == (len(steps) > 1)


def test_auto_find_batch_size_knows_the_error(on_card, samples):
    options = {"data": samples(1, 2000, 2000), "max_steps": 1, **ONE_BY_EIGHT}
    with pytest.raises(SmartPadError) as raised:
        on_card(5_000_000, {}, **options)
    assert should_reduce_batch_size(raised.value)


class Twice(Trainer):
    """From the fourth step on, as with a consistency loss after a warm-up."""

    def compute_loss(self, model, inputs, **_):
        return sum(model(**inputs).loss for _ in range(1 + (self.state.global_step >= 3)))


def test_a_call_that_no_earlier_pass_made_is_checkpointed(on_card, samples, monkeypatch):
    options = {"data": samples(8, 200, 200), "max_steps": 6, "cls": Twice, **EIGHT_BY_ONE}
    capacity = int(1.5 * on_card(**options | {"max_steps": 2}).card.most)
    options |= {"gradient_checkpointing": True}
    ours = on_card(capacity, {"memory_limit": capacity}, **options)
    kept = [each.kept for each in ours.plans]
    assert kept[2] == 6 > kept[5] > 0
    assert_same_training(ours, on_card(**options))
    monkeypatch.setattr(Layers, "most_calls", property(lambda _: 1.0, lambda *_: None), raising=False)
    monkeypatch.setattr(Layers, "_calls", property(lambda _: Counter(), lambda *_: None), raising=False)
    with pytest.raises(torch.OutOfMemoryError):
        on_card(capacity, {"memory_limit": capacity}, **options)


class Cached(Trainer):
    def compute_loss(self, model, inputs, **_):
        start, rest = inputs["input_ids"].split([4, inputs["input_ids"].shape[1] - 4], dim=1)
        return model(rest, past_key_values=model(start, use_cache=True).past_key_values, labels=rest).loss


def test_an_unknown_loss_gets_no_checkpointing_that_it_has_not_asked_for(on_card, monkeypatch):
    stock = on_card(cls=Cached)
    assert_same_training(on_card(settings={"memory_limit": "1GB"}, cls=Cached), stock)
    monkeypatch.setattr("smartpad_plugin.planning.step_rules._for_memory", lambda *_: iter(()))
    with pytest.raises(AssertionError, match=r"loss|grad_norm"):
        assert_same_training(on_card(settings={"memory_limit": "1GB"}, cls=Cached), stock)
