"""No patch of smartpad's vanishes unnoticed, and none outlives its pass."""

from contextlib import nullcontext
from functools import partial
from itertools import count

import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from harness.compare import assert_same_training
from harness.models import build_model, changing
from harness.watch import in_probe
from smartpad_plugin import SmartPadError, attach
from smartpad_plugin.patching import comes_from, wrap_method

pytestmark = pytest.mark.usefixtures("reference_kernels")
HYBRID = partial(build_model, "lfm2", layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False)
EXPERTS = partial(build_model, "mixtral", num_local_experts=4, output_router_logits=True)


def reset_forward(mixer):
    mixer.forward = partial(type(mixer).forward, mixer)


def as_under_hub_kernels():
    """transformers sets a layer's `forward` anew at each change of mode. The kernels themselves need a GPU."""
    model = HYBRID().eval()
    mixer, train = model.model.layers[0].conv, model.model.layers[0].conv.train
    mixer.train = lambda mode=True: (mixer.training != mode and reset_forward(mixer), train(mode))[1]
    return model


@pytest.mark.parametrize("settings", [{}, {"tokens_per_pass": None}], ids=str)
def test_a_change_of_mode_comes_before_the_patches(both, samples, monkeypatch, settings):
    options = {"options": {"eval_dataset": samples(4)}, "eval_strategy": "steps", "eval_steps": 1, "max_steps": 3}
    stock, ours, _ = both(as_under_hub_kernels, settings, **options)
    assert ours.flattened
    assert_same_training(ours, stock)
    monkeypatch.setattr("smartpad_plugin.trainer.bridge.in_training_mode", nullcontext)
    with pytest.raises(SmartPadError, match=r"replaced `Lfm2ShortConv.forward`"):
        both(as_under_hub_kernels, settings, **options)


RESETS = {
    "attn_implementation": lambda model: model.set_attn_implementation("sdpa"),
    "Linear.forward": lambda model: reset_forward(model.lm_head),
}


@pytest.mark.parametrize("name", RESETS)
def test_so_does_what_a_model_sets_anew_at_each_train(both, monkeypatch, name):
    def model():
        built = build_model()
        train = built.model.train
        built.model.train = lambda mode=True: (RESETS[name](built), train(mode))[1]
        return built

    stock, ours, _ = both(model)
    assert ours.flattened
    assert_same_training(ours, stock)
    monkeypatch.setattr("smartpad_plugin.trainer.bridge.in_training_mode", nullcontext)
    with pytest.raises(SmartPadError, match=f"replaced `.*{name}`"):
        both(model)


def test_a_patch_that_is_replaced_within_a_pass_stops_the_run_before_the_optimizer_steps(trainer):
    ours = trainer(HYBRID())
    model, state = ours.trainer.model.model, lambda: ours.trainer.state.global_step
    changing(model.embed_tokens, lambda output: (state() and reset_forward(model.layers[0].conv), output)[1])
    attach(ours.trainer)
    with pytest.raises(SmartPadError, match=r"replaced `Lfm2ShortConv.forward`.*batching: host"):
        ours.trainer.train()
    assert state() == 1


def test_a_wrapper_that_is_put_around_a_patch_stays_and_the_patch_does_not():
    layer = torch.nn.Identity()
    with wrap_method(layer, "forward", lambda forward, value: forward(value) + 1):
        changing(layer, lambda value: 10 * value)
        assert layer(1) == 20
    assert layer(1) == 10


def all_that_is_patched(trainer):
    modules = list(trainer.model.modules())
    tables = [table for module in modules for table in (module._forward_pre_hooks, module._forward_hooks)]
    hooks = [hook for table in tables for hook in table.values() if not comes_from(hook, ["transformers"])]
    owners = (trainer, trainer.accelerator, *modules)
    methods = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
    flags = [vars(module).get("gradient_checkpointing") for module in modules]
    attention = trainer.model.config._attn_implementation, ALL_ATTENTION_FUNCTIONS["sdpa"]
    return hooks, methods, flags, attention, [weight.requires_grad for weight in trainer.model.parameters()]


@pytest.mark.parametrize("model", [HYBRID, EXPERTS], ids=["by the step", "within calls"])
@pytest.mark.parametrize("moment", ["probe", "forward", "backward", "evaluation"])
def test_ctrl_c_leaves_no_patch_behind(trainer, samples, model, moment):
    """A notebook keeps the traceback, and with it every block that was left open."""
    options = {"options": {"eval_dataset": samples(4)}, "eval_strategy": "steps", "eval_steps": 1, "max_steps": 2}
    ours, turns = trainer(model(), **options), count()

    def interrupt(*_):
        if next(turns) == 0:
            raise KeyboardInterrupt

    def at_the_moment(output):
        now = "probe" if in_probe() else "forward" if torch.is_grad_enabled() else "evaluation"
        if moment == now:
            interrupt()
        if (moment, now) == ("backward", "forward"):
            output.register_hook(interrupt)
        return output

    changing(ours.trainer.model.get_input_embeddings(), at_the_moment)
    attach(ours.trainer, memory_limit="1GB")
    before = all_that_is_patched(ours.trainer)
    with pytest.raises(KeyboardInterrupt) as kept:
        ours.trainer.train()
    assert all_that_is_patched(ours.trainer) == before
    ours.layer_batches.clear()
    ours.trainer.train()
    assert kept.traceback
    assert ours.flattened
