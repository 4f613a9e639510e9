"""An unknown hook leaves the run as the host's. One that is said to only watch costs nothing."""

import copy
from functools import partial, wraps
from types import SimpleNamespace

import pytest
import torch

from harness.compare import assert_same_training
from harness.models import build_model
from smartpad_plugin import ConfigError, attach, read_only
from smartpad_plugin.origins import is_read_only

MIXTRAL = partial(build_model, "mixtral", num_local_experts=4, output_router_logits=True)


def mlp(model):
    return model.model.layers[0].mlp


REGISTERS = {
    "after a layer": lambda model, hook: mlp(model).register_forward_hook(hook),
    "before one": lambda model, hook: mlp(model).register_forward_pre_hook(hook),
    "in the backward pass": lambda model, hook: model.model.norm.register_full_backward_hook(hook),
    "on every module": lambda _, hook: torch.nn.modules.module.register_module_forward_pre_hook(hook),
}


@pytest.fixture
def train(trainer):
    """Returns the record, and the shapes that the hook has seen."""

    def run(settings=None, register=REGISTERS["after a layer"], mark=lambda hook: hook, model=build_model):
        record, shapes = trainer(model(), max_steps=2, gradient_checkpointing=True), []

        def note(module, given, *_):
            shapes.append([each.shape for each in given if torch.is_tensor(each)])

        with register(record.trainer.model, mark(note)):
            if settings is not None:
                attach(record.trainer, **settings)
            record.trainer.train()
        return record, shapes

    return run


@pytest.mark.parametrize("place", REGISTERS)
@pytest.mark.parametrize("model", [build_model, MIXTRAL], ids=["by the step", "within calls"])
def test_an_unknown_hook_sees_just_what_it_does_without_smartpad(train, said, place, model):
    """So no probe has run, and under the limit no layer has been kept."""
    run = partial(train, register=REGISTERS[place], model=model)
    (stock, expected), (ours, seen) = run(), run({"memory_limit": "1GB"})
    assert seen == expected
    assert_same_training(ours, stock)
    named = ("test_hooks.train.run.note`", "`read_only`", "`smartpad.read_only_hooks`")
    assert any(all(part in line for part in named) for line in said)
    assert run({"memory_limit": "1GB"}, mark=read_only)[1] != expected


@pytest.mark.parametrize(
    ("mark", "packages", "acts"),
    [(read_only, [], True), (None, ["tests"], True), (None, ["tests.trainer"], True), (None, ["test", "torch"], False)],
)
def test_one_that_only_watches_costs_nothing(train, mark, packages, acts):
    (stock, _), (ours, _) = train(), train({"read_only_hooks": packages}, mark=mark or (lambda hook: hook))
    assert ours.flattened == (len(ours.batches) < len(stock.batches)) == acts
    assert_same_training(ours, stock)


def test_a_forced_layout_stops_the_run_and_names_the_remedy(train):
    with pytest.raises(ConfigError, match=r"the hook `.*note` may change the training, unless `read_only`"):
        train({"batching": "flatten"})


def test_one_on_a_weight_that_only_watches_lets_passes_merge(train):
    def register(model, hook):
        return mlp(model).up_proj.weight.register_hook(read_only(lambda gradient: None))

    (stock, _), (ours, _) = train(register=register), train({}, register)
    assert len(ours.batches) < len(stock.batches)


def test_wandbs_own_hooks_are_known(trainer, monkeypatch):
    """A function with wandb's globals stands in for its hook on the model, which reads no output."""
    ours = trainer(max_steps=1)
    ours.trainer.model.register_forward_hook(eval("lambda *_: None", {"__name__": "wandb.integration.torch"}))
    attach(ours.trainer)
    ours.trainer.train()
    assert ours.flattened
    assert sum(ours.output_positions) < ours.real_tokens


class Watcher:
    def plain(self, *_):
        pass

    @read_only
    def __call__(self, *_):
        pass


def test_the_mark_holds_for_every_kind_of_callable_and_spreads_to_no_other():
    def function(*_):
        pass

    assert read_only(function) is function
    marked = [function, partial(function), read_only(Watcher().plain), read_only(print), Watcher()]
    assert all(map(is_read_only, [*marked, *copy.deepcopy(marked)]))
    assert not any(map(is_read_only, [Watcher().plain, print, wraps(function)(lambda: None)]))
    with pytest.raises(TypeError, match="takes a hook, not SimpleNamespace"):
        read_only(SimpleNamespace())


def with_momentum():
    """As Grokfast: each gradient gains the running mean of those before it."""
    model, mean = build_model(), [0]

    def add_mean(gradient):
        mean[0] = 0.9 * mean[0] + 0.1 * gradient
        return gradient + 2 * mean[0]

    model.model.norm.weight.register_hook(add_mean)
    return model


@pytest.mark.parametrize("settings", [{}, {"batching": "host"}], ids=str)
def test_one_on_a_weight_never_gets_a_gradient_of_the_probes(both, monkeypatch, settings):
    stock, ours, _ = both(with_momentum, settings)
    assert ours.flattened == (not settings)
    assert_same_training(ours, stock)
    monkeypatch.setattr("smartpad_plugin.probe.undisturbed.hooks_of_weight", lambda _: ())
    with pytest.raises(AssertionError):
        assert_same_training(both(with_momentum, settings)[1], stock)


@pytest.mark.parametrize("mode", ["all", "any"])
def test_one_on_several_weights_gets_each_micro_batch(train, mode):
    def register(model, _):
        return torch.autograd.graph.register_multi_grad_hook(list(mlp(model).parameters()), note, mode=mode)

    def note(gradients):
        calls.append(1)

    calls = []
    stock, _ = train(register=register)
    ours, _ = train({}, register)
    assert len(calls) == 2 * len(stock.batches) == 2 * len(ours.batches)
