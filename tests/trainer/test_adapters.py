"""PEFT's methods: those that smartpad has read gain, and all others keep the host's batches."""

from functools import partial

import peft
import pytest
import torch

from harness.compare import assert_same_training
from harness.models import build_model
from smartpad_plugin.inspection import adapters

ON = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]}
READ = {
    "LORA": partial(peft.LoraConfig, **ON, use_dora=True, init_lora_weights=False),
    "OFT": partial(peft.OFTConfig, **ON, oft_block_size=8, init_weights=False),
    "IA3": partial(peft.IA3Config, **ON, feedforward_modules=[]),
    "LOHA": partial(peft.LoHaConfig, **ON, init_weights=False),
    "LOKR": partial(peft.LoKrConfig, **ON, init_weights=False),
    "VERA": partial(peft.VeraConfig, **ON, r=8, init_weights=False),
    "LN_TUNING": partial(peft.LNTuningConfig, task_type="CAUSAL_LM", target_modules=["input_layernorm"]),
    "TRAINABLE_TOKENS": partial(
        peft.TrainableTokensConfig, token_indices=[*range(3, 99)], target_modules=["embed_tokens"]
    ),
}


def with_adapter(config):
    model = build_model()
    torch.manual_seed(0)
    return peft.get_peft_model(model, config())


@pytest.mark.parametrize("method", sorted(adapters.METHODS))
def test_a_method_that_was_read_trains_as_in_the_stock_trainer(both, method):
    stock, ours, _ = both(partial(with_adapter, READ[method]), max_steps=2, learning_rate=0.01)
    assert ours.flattened
    assert_same_training(ours, stock)


def with_a_variant():
    """As VeLoRA, it takes something from the mean of the first call's tokens. An older PEFT does not have that."""

    class Centred(peft.tuners.lora.layer.LoraVariant):
        mean = None

        def forward(self, module, active_adapter, x, result, **_):
            self.mean = x.detach().mean((0, 1)) if self.mean is None else self.mean
            return result + module.lora_B[active_adapter](module.lora_A[active_adapter](x - self.mean))

    model = with_adapter(partial(peft.LoraConfig, **ON, init_lora_weights=False))
    model.get_base_model().model.layers[0].self_attn.v_proj.lora_variant["default"] = Centred()
    return model


UNREAD = {
    "Centred": with_a_variant,
    "ADALORA": partial(with_adapter, partial(peft.AdaLoraConfig, **ON, total_step=9)),
    "ROAD": partial(with_adapter, partial(peft.RoadConfig, **ON, group_size=8)),
}


@pytest.mark.parametrize("name", UNREAD)
@pytest.mark.parametrize("bf16", [False, True])
def test_any_other_keeps_the_hosts_batches(both, name, bf16):
    stock, ours, line = both(UNREAD[name], max_steps=2, bf16=bf16)
    assert f"host: smartpad has not read PEFT's {name}" in line
    assert ours.lengths == stock.lengths
    assert_same_training(ours, stock)


def test_the_control_that_trusts_every_variant_trains_otherwise(both, monkeypatch):
    monkeypatch.setattr("smartpad_plugin.inspection.info.unread_adapter", lambda _: None)
    stock, ours, _ = both(with_a_variant, max_steps=2)
    with pytest.raises(AssertionError):
        assert_same_training(ours, stock)
