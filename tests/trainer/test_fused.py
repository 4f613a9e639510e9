"""LoRA with less memory traffic, and checkpoints that stop early. tests/gpu has the norms, which need CUDA's kernel."""

import copy
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import Trainer

from harness.compare import assert_close_in_bf16, assert_same_training
from harness.fp8 import to_float8
from harness.fused import FirstGradient, counting_fused, distance
from harness.models import build_model, changing
from smartpad_plugin import ConfigError, attach, read_only
from smartpad_plugin.models.fused.ops import FusedOps
from smartpad_plugin.models.saving.layers import Layers
from smartpad_plugin.step.ladder import Saves

IDS = torch.randint(3, 384, (2, 100), generator=torch.Generator().manual_seed(0))
REENTRANT = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}


def config(**options):
    return LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **{"lora_alpha": 24, **options})


def lora(dtype=torch.float32, shape=None, **options):
    return randomised(get_peft_model(build_model(**shape or {}).to(dtype), config(**options)))


def randomised(model):
    torch.manual_seed(1)
    for name, weight in model.named_parameters():
        if "lora_B" in name or "bias" in name:
            torch.nn.init.normal_(weight, std=0.03)
    return model


def gradient(model, fused, autocast=True):
    model.zero_grad()
    torch.manual_seed(2)
    with FusedOps([model] * fused, norms=False).active(), counting_fused() as counts:
        with torch.autocast("cpu", enabled=autocast):
            loss = model(IDS, labels=IDS).loss
        loss.backward()
    return torch.cat(
        [weight.grad.flatten().float() for weight in model.parameters() if weight.grad is not None]
    ), counts


def two_adapters(dtype):
    model = lora(dtype)
    model.add_adapter("other", config(r=4, use_rslora=True))
    model.base_model.set_adapter(["default", "other"])
    return randomised(model)


def changed_adapter(dtype):
    model = two_adapters(dtype)
    model.set_adapter("other")
    return model


def hooked(dtype):
    model = lora(dtype)
    for name, module in model.named_modules():
        if name.endswith("base_layer"):
            module.register_forward_hook(lambda _, __, output: output * 1.25)
    return model


BIASES = {"mlp_bias": True, "attention_bias": True}
MODELS = {
    "plain": lora,
    "rsLoRA": partial(lora, use_rslora=True),
    "dropout": partial(lora, lora_dropout=0.2),
    "biases": partial(lora, shape=BIASES, lora_bias=True, bias="lora_only"),
    "two adapters": two_adapters,
    "a changed adapter": changed_adapter,
    "a hook on the frozen layer": hooked,
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_under_autocast_the_gradient_is_as_near_to_float32s_as_stocks(name, dtype):
    model = MODELS[name](dtype).train()
    exact, _ = gradient(copy.deepcopy(model).float(), False, autocast=False)
    (stock, _), (ours, counts) = gradient(model, False), gradient(model, True)
    assert counts.keys() == {"cast" if "hook" in name else "products"}
    assert 0 < distance(ours, exact) <= 1.2 * distance(stock, exact) < 0.1


def test_the_control_with_a_wrong_scale_is_further(monkeypatch):
    model = lora()
    exact, stock = gradient(model, False, autocast=False)[0], gradient(model, False)[0]
    monkeypatch.setattr(
        "smartpad_plugin.models.fused.lora.linear", lambda *args: 1.05 * torch.nn.functional.linear(*args)
    )
    assert distance(gradient(model, True)[0], exact) > 1.2 * distance(stock, exact)


@pytest.mark.parametrize("fused", [True, False], ids=["as it is", "the control"])
def test_it_keeps_no_copy_of_the_input(fused):
    layer, saved = lora(torch.bfloat16).base_model.model.model.layers[0].mlp.down_proj, []
    states = torch.randn(1, 200, 96, dtype=torch.bfloat16, requires_grad=True)
    with (
        FusedOps([layer] * fused, norms=False).active(),
        torch.autocast("cpu"),
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor),
    ):
        layer(states)
    places = {tensor.data_ptr() for tensor in saved if tensor.numel() == states.numel()}
    assert (places == {states.data_ptr()}) == fused


def in_fp8():
    to_float8(model := build_model(hidden_size=64, num_attention_heads=4))
    return get_peft_model(model, config())


def test_what_it_has_not_read_keeps_pefts_code():
    assert not gradient(lora(), True, autocast=False)[1]
    assert not gradient(lora(use_dora=True), True)[1]
    assert not FusedOps([in_fp8()], norms=False).adapters
    model = lora()
    with torch.autocast("cpu"), torch.no_grad(), counting_fused() as counts:
        with model.disable_adapter():
            expected = model(IDS).logits
        with FusedOps([model], norms=False).active(), model.disable_adapter():
            assert torch.equal(model(IDS).logits, expected)
    assert not counts
    changing(layer := model.base_model.model.model.layers[0].mlp.up_proj, lambda output: output)
    assert layer not in FusedOps([model], norms=False).adapters


@pytest.mark.parametrize("settings", [{}, {"memory_limit": "1GB"}, {"padding_side": "left"}], ids=str)
def test_a_run_under_autocast_is_fused_and_leaves_nothing_patched(trainer, settings):
    def train(bf16, settings=None):
        record = trainer(lora(), bf16=bf16, max_steps=1, max_grad_norm=0, **REENTRANT)
        first = FirstGradient(record.trainer)
        if settings is not None:
            attach(record.trainer, **settings)
        with counting_fused() as counts:
            record.trainer.train()
        assert not any("forward" in vars(module) for module in record.trainer.model.base_model.modules())
        return first.value, counts

    (ours, counts), (stock, _), (exact, _) = train(True, settings), train(True), train(False)
    assert counts.keys() == {"products", "checkpoints"}
    assert distance(ours, exact) <= 1.2 * distance(stock, exact)


@pytest.mark.parametrize("case", ["fused_ops: false", "batching: host", "an unknown hook"])
def test_it_is_off(trainer, said, case):
    record = trainer(lora(), bf16=True, max_steps=1, **REENTRANT)
    hook = read_only if "hook" not in case else lambda function: function
    record.trainer.model.base_model.model.model.norm.register_forward_hook(hook(lambda *_: None))
    attach(record.trainer, **dict([case.split(": ")] if ": " in case else []))
    with counting_fused() as counts:
        record.trainer.train()
    assert not counts
    assert any("fused_ops = " in line and "auto" not in line for line in said)


def test_a_layer_takes_no_tokens_and_its_input_by_name():
    layer = lora().base_model.model.model.layers[0].mlp.up_proj
    with FusedOps([layer], norms=False).active(), torch.autocast("cpu"), counting_fused() as counts:
        assert layer(x=torch.zeros(0, 48)).shape == (0, 96)
    assert counts["products"]


class CountsFlops(Trainer):
    def compute_loss(self, *args, **kwargs):
        with FlopCounterMode(display=False):
            return super().compute_loss(*args, **kwargs)


class AddsAnEarlierLoss(Trainer):
    def training_step(self, model, inputs, *args):
        self.earlier = model(**inputs).loss
        return super().training_step(model, inputs, *args)

    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) + self.earlier


@pytest.mark.parametrize("cls", [CountsFlops, AddsAnEarlierLoss])
def test_a_checkpoint_runs_again_as_it_ran(both, cls):
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
    with counting_fused() as counts:
        stock, ours, _ = both(lora, cls=cls, bf16=True, max_steps=2, **options)
    assert counts["cast" if cls is CountsFlops else "products"]
    assert_close_in_bf16(ours, stock)


def test_a_layer_with_a_frozen_adapter_stays_reentrant():
    """Turning an adapter off and on again, as for DPO's reference, thaws it between the two passes."""
    model = lora().train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    frozen = model.base_model.model.model.layers[1].mlp.up_proj.lora_A.requires_grad_(False)
    with counting_fused() as counts, Layers(model).saving(Saves(), stops_early=True), torch.autocast("cpu"):
        loss = model(IDS, labels=IDS).loss
    frozen.requires_grad_(True)
    loss.backward()
    assert counts["checkpoints"] == 1


def test_a_bad_value_names_the_key(trainer):
    with pytest.raises(ConfigError, match=r"smartpad\.fused_ops.*auto or false"):
        attach(trainer().trainer, fused_ops="liger")


def test_generation_within_a_loss_runs_pefts_code():
    ops = FusedOps([model := lora()], norms=False)
    with ops.active(), torch.autocast("cpu"), counting_fused() as counts:
        model.generate(input_ids=IDS[:, :4], max_new_tokens=2)
        assert not counts
        model(IDS)
    assert counts


class Products(TorchDispatchMode):
    """torch's own counter puts hooks on all modules, which smartpad then has to call."""

    flops = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            self.flops += 2 * args[-2].numel() * args[-1].shape[1]
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("adapter", [False, True])
def test_a_checkpoint_does_not_compute_the_last_product_again(adapter):
    def flops(stops_early):
        with (
            Products() as counter,
            FusedOps([model], norms=False).active(),
        ):
            with Layers(model).saving(Saves(), stops_early=stops_early), torch.autocast("cpu"):
                loss = model(IDS, labels=IDS).loss
            loss.backward()
        return counter.flops

    model = (lora() if adapter else build_model()).train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    assert flops(False) - flops(True) == 2 * IDS.numel() * 2 * 48 * 96


@pytest.mark.parametrize(("model", "bf16", "layers"), [(build_model, False, 2), (lora, True, 2), (lora, False, 0)])
def test_stopping_early_trains_as_stock_and_is_used_where_it_spares_a_product(both, model, bf16, layers):
    with counting_fused() as counts:
        stock, ours, _ = both(model, bf16=bf16, **REENTRANT)
    assert counts["checkpoints"] == layers * len(ours.batches)
    (assert_close_in_bf16 if bf16 else assert_same_training)(ours, stock)


class ReadsWithin(Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


@pytest.mark.parametrize(
    "options",
    [
        {"model": partial(build_model, "mixtral")},
        {"cls": ReadsWithin},
        {"settings": {"checkpointing": "host"}},
    ],
    ids=["experts", "an unknown loss", "checkpointing: host"],
)
def test_a_reentrant_checkpoint_stays(both, options):
    with counting_fused() as counts:
        both(max_steps=1, **REENTRANT, **options)
    assert not counts["checkpoints"]
