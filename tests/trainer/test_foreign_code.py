"""Code that smartpad has not read stays in charge, and the run keeps every gain that this allows."""

from functools import partial, wraps
from itertools import islice
from types import MethodType

import pytest
import torch
from transformers import DataCollatorForSeq2Seq, LlamaForCausalLM, Trainer, TrainerCallback
from transformers.loss import loss_utils

from harness.compare import assert_same_training
from harness.models import build_model
from smartpad_plugin import attach
from smartpad_plugin.patching import around

RARE = 383
"""Only the second step holds this token, so no probe can meet it."""


def without_rare(labels):
    return labels if labels is None else labels.masked_fill(labels == RARE, -100)


def on_labels(forward):
    """`wraps` makes it look like the function of transformers'."""

    @wraps(forward)
    def changed(*args, labels=None, **options):
        return forward(*args, labels=without_rare(labels), **options)

    return changed


def on_second_argument(function):
    return lambda logits, labels, *args, **options: function(logits, without_rare(labels), *args, **options)


def subclass(owner, **methods):
    owner.__class__ = type("Own", (type(owner),), methods)


def masking_inputs(trainer, inputs):
    return {**inputs, "labels": without_rare(inputs["labels"])}


def masking_each_tensor(trainer, value):
    is_labels = torch.is_tensor(value) and bool((value == -100).any())
    return without_rare(value) if is_labels else Trainer._prepare_input(trainer, value)


def layer(trainer):
    return trainer.model.model.layers[0].mlp


def centre(output):
    return output - output.mean(1, keepdim=True)


def returns_a_value(module, args, output):
    return centre(output)


def changes_in_place(module, args, output):
    output.sub_(output.detach().mean(1, keepdim=True))


def changes_its_data(module, args, output):
    output.data.copy_(centre(output.data))


def changes_the_gradient(module, args, output):
    if output.requires_grad:
        output.register_hook(centre)


def changes_the_arguments(module, args, kwargs):
    kwargs["labels"] = without_rare(kwargs.get("labels"))


class Centres:
    def __call__(self, module, args):
        return (centre(args[0]),)


def clip(trainer):
    torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.1)


def clips_between(trainer, patch):
    trainer.add_callback(type("Clips", (TrainerCallback,), {"on_substep_end": lambda *_, **__: clip(trainer) and None}))


def clips_after_backward(trainer, patch):
    backward = trainer.accelerator.backward
    trainer.accelerator.backward = lambda *args, **options: (backward(*args, **options), clip(trainer))


def halves_the_sum(weight):
    weight.grad /= 2


GETS_THE_HOSTS_ROWS = {
    "forward in a subclass": lambda t, _: subclass(t.model, forward=on_labels(LlamaForCausalLM.forward)),
    "forward on the instance": lambda t, _: setattr(t.model, "forward", on_labels(t.model.forward)),
    "forward in its class": lambda t, patch: patch(LlamaForCausalLM, "forward", on_labels(LlamaForCausalLM.forward)),
    "loss_function": lambda t, _: setattr(t.model, "loss_function", on_second_argument(t.model.loss_function)),
    "loss_function in a subclass": lambda t, _: subclass(
        t.model, loss_function=property(lambda _: on_second_argument(loss_utils.ForCausalLMLoss))
    ),
    "the cross-entropy below it": lambda t, patch: patch(
        loss_utils, "fixed_cross_entropy", on_second_argument(loss_utils.fixed_cross_entropy)
    ),
    "_prepare_inputs": lambda t, _: subclass(t, _prepare_inputs=masking_inputs),
    "_prepare_inputs on the instance": lambda t, _: setattr(t, "_prepare_inputs", MethodType(masking_inputs, t)),
    "_prepare_inputs in Trainer": lambda t, patch: patch(Trainer, "_prepare_inputs", masking_inputs),
    "a method that another calls": lambda t, _: subclass(t, _prepare_input=masking_each_tensor),
    "a hook that returns": lambda t, _: layer(t).register_forward_hook(returns_a_value),
    "a lambda that returns": lambda t, _: layer(t).register_forward_hook(lambda _, __, output: centre(output)),
    "a hook in place": lambda t, _: layer(t).register_forward_hook(changes_in_place),
    "a hook on data": lambda t, _: layer(t).register_forward_hook(changes_its_data),
    "a hook that adds one": lambda t, _: layer(t).register_forward_hook(changes_the_gradient),
    "a hook on arguments": lambda t, _: t.model.register_forward_pre_hook(changes_the_arguments, with_kwargs=True),
    "an object as a hook": lambda t, _: layer(t).register_forward_pre_hook(Centres()),
    "a backward hook": lambda t, _: layer(t).register_full_backward_hook(lambda _, into, __: (centre(into[0]),)),
}
GETS_EACH_MICRO_BATCH = {
    "a callback": clips_between,
    "a replaced backward": clips_after_backward,
    "a hook on a weight": lambda t, _: layer(t).up_proj.weight.register_hook(lambda gradient: gradient.sign()),
    "a hook of torch's making": lambda t, _: layer(t).up_proj.weight.register_hook(partial(torch.clamp, min=0)),
    "a hook on its sum": lambda t, _: layer(t).up_proj.weight.register_post_accumulate_grad_hook(halves_the_sum),
}


@pytest.fixture
def train(trainer, samples):
    data = [{name: [min(each, RARE - 1) for each in values] for name, values in row.items()} for row in samples(24)]
    for row in data[12:]:
        row["input_ids"][-2:] = row["labels"][-2:] = [RARE, RARE]

    def run(change, active, late=False):
        record = trainer(data=data, max_steps=2)
        record.trainer._get_train_sampler = lambda *_: range(len(data))
        with pytest.MonkeyPatch.context() as patch:
            actions = [lambda: change(record.trainer, patch.setattr), lambda: active and attach(record.trainer)]
            for action in reversed(actions) if late else actions:
                action()
            record.trainer.train()
        return record

    return run


class Everything:
    def __contains__(self, package):
        return True


def assert_wrong_if_trusted(train, change, stock, monkeypatch, blind):
    monkeypatch.setattr("smartpad_plugin.origins.KNOWN", Everything())
    monkeypatch.setattr("smartpad_plugin.models.hooks._is_the_users", lambda _: False)
    blind("check_padding", "check_causal", "check_rows", "check_flat", "check_shared")
    with pytest.raises(AssertionError):
        assert_same_training(train(change, True), stock)


@pytest.mark.parametrize("name", GETS_THE_HOSTS_ROWS)
def test_it_gets_the_hosts_rows(train, name, monkeypatch, blind):
    change = GETS_THE_HOSTS_ROWS[name]
    stock = train(change, False)
    for late in (False, True):
        ours = train(change, True, late)
        assert ours.lengths == stock.lengths
        assert_same_training(ours, stock)
    assert_wrong_if_trusted(train, change, stock, monkeypatch, blind)


@pytest.mark.parametrize("name", GETS_EACH_MICRO_BATCH)
def test_it_gets_each_micro_batch_without_its_padding(train, name, monkeypatch, blind):
    change = GETS_EACH_MICRO_BATCH[name]
    stock, ours = train(change, False), train(change, True)
    assert ours.flattened
    assert len(ours.batches) == len(stock.batches)
    assert_same_training(ours, stock)
    assert_wrong_if_trusted(train, change, stock, monkeypatch, blind)


def test_a_module_around_the_model_stays_in_charge(both):
    class Around(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = build_model()

        def forward(self, input_ids, attention_mask, labels):
            return self.inner(input_ids[:, :80], attention_mask[:, :80], labels=labels[:, :80])

    stock, ours, line = both(Around)
    assert "host: `Around.forward`" in line
    assert_same_training(ours, stock)


def test_methods_and_callbacks_outside_the_step_cost_nothing(train):
    def change(trainer, _):
        subclass(
            trainer,
            log=lambda *args: Trainer.log(*args),
            create_optimizer=lambda *args: Trainer.create_optimizer(*args),
        )
        trainer.add_callback(
            type("Ends", (TrainerCallback,), {"on_pre_optimizer_step": lambda *_, **__: clip(trainer) and None})
        )

    stock, ours = train(change, False), train(change, True)
    assert len(ours.batches) < len(stock.batches)
    assert_same_training(ours, stock)


@pytest.mark.parametrize("divisor", [7, 1000])
def test_a_count_of_labels_need_not_be_whole(train, divisor):
    def change(trainer, _):
        trainer.args.max_grad_norm, trainer.args.learning_rate = 0, 0.05 / divisor
        subclass(trainer, _get_num_items_in_batch=lambda *args: Trainer._get_num_items_in_batch(*args) / divisor)

    stock, ours = train(change, False), train(change, True)
    assert len(ours.batches) < len(stock.batches)
    assert_same_training(ours, stock)


@pytest.mark.parametrize("event", ["on_step_begin", "on_substep_end", "on_pre_optimizer_step"])
def test_a_training_step_that_was_not_expected_drops_nothing(train, samples, event):
    def change(trainer, _):
        batch = trainer.data_collator(samples(1, seed=3))

        def replay(*_, **__):
            trainer.training_step(trainer.model, dict(batch), torch.tensor(50))

        trainer.add_callback(type("Replays", (TrainerCallback,), {event: replay}))

    stock, ours = train(change, False), train(change, True)
    assert ours.flattened
    assert ours.real_tokens == stock.real_tokens
    assert_same_training(ours, stock)


def test_a_last_call_with_another_batch_still_runs_those_that_were_put_off(train):
    def change(trainer, _):
        def copying(original, model, inputs, *rest):
            return original(model, dict(inputs) if trainer.accelerator.sync_gradients else inputs, *rest)

        around(trainer, "training_step", copying)

    stock, ours = train(change, False), train(change, True, late=True)
    assert ours.real_tokens == stock.real_tokens
    assert_same_training(ours, stock)


def test_batches_that_a_callback_draws_are_not_put_off(train):
    def change(trainer, _):
        def replay(*_, **__):
            batches, count = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 2, trainer.args.device)
            trainer.training_step(trainer.model, batches[0], count)

        trainer.add_callback(type("Replays", (TrainerCallback,), {"on_step_begin": replay}))

    stock, ours = train(change, False), train(change, True)
    assert ours.flattened
    assert ours.real_tokens == stock.real_tokens
    assert_same_training(ours, stock)


def test_an_evaluation_loop_of_the_users_gets_each_batchs_own_loss(trainer, samples, monkeypatch):
    class FirstThree(Trainer):
        def evaluation_loop(self, loader, *args, **options):
            self.losses = [self.prediction_step(self.model, batch, True)[0].item() for batch in islice(loader, 3)]
            return super().evaluation_loop(loader, *args, **options)

    def losses(active):
        own = trainer(cls=FirstThree, per_device_eval_batch_size=2).trainer
        if active:
            attach(own)
        own.evaluate(samples())
        return own.losses

    assert losses(True) == pytest.approx(losses(False), rel=1e-5)
    monkeypatch.setattr("smartpad_plugin.origins.KNOWN", Everything())
    assert losses(True) != pytest.approx(losses(False), rel=1e-5)


def test_a_cut_that_would_shorten_a_row_of_packs_stops_the_run(trainer):
    def cutting(own, inputs):
        return {name: each[:, :64] for name, each in Trainer._prepare_inputs(own, inputs).items()}

    ours = trainer(cls=type("Cuts", (Trainer,), {"_prepare_inputs": cutting})).trainer
    attach(ours, packing=True, max_length=64)
    with pytest.raises(NotImplementedError, match=r"cuts smartpad's flat row.*smartpad.packing"):
        ours.train()


def test_under_packing_a_batch_of_a_callbacks_runs_as_it_is(trainer, tokenizer, samples):
    ours, batch = trainer(max_steps=1), DataCollatorForSeq2Seq(tokenizer)(samples(2))

    def replay(*_, **__):
        ours.trainer.training_step(ours.trainer.model, dict(batch), torch.tensor(50))

    ours.trainer.add_callback(type("Replays", (TrainerCallback,), {"on_step_begin": replay}))
    attach(ours.trainer, packing=True, max_length=64)
    ours.trainer.train()
    assert torch.equal(ours.batches[0]["input_ids"], batch["input_ids"])
    assert ours.flattened
