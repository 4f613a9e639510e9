"""MLPs in tiles, and layers' inputs in host RAM. On a CPU the second is forced; tests/gpu shows what it saves."""

import re
from collections import Counter
from functools import partial

import pytest
import torch
from peft import LoraConfig, OFTConfig, get_peft_model
from transformers import DataCollatorWithFlattening
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.llama.modeling_llama import LlamaMLP

from harness.compare import assert_same_training
from harness.fp8 import MISALIGNED, cuda_shape_rule, to_float8
from harness.models import build_model, changing
from harness.small_gpu import counting_savings, forcing, on_a_small_gpu
from smartpad_plugin import SmartPadError, attach, read_only
from smartpad_plugin.families.decoders import KNOWN_MLPS
from smartpad_plugin.models.saving import offload, tiles
from smartpad_plugin.models.saving.layers import Layers
from smartpad_plugin.step.ladder import Saves
from tests.trainer.trl_jobs import build_trainer

ROOMY = {"memory_limit": "1GB"}
WIDE = partial(build_model, num_hidden_layers=3, intermediate_size=1024, num_attention_heads=2, num_key_value_heads=2)
ALONE = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "gradient_checkpointing": True}


def lora(model, **options):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **options)
    return get_peft_model(model, config)


def forced(record, rung=0):
    attach(record.trainer, **ROOMY)
    with forcing(lambda _: rung), counting_savings() as counts:
        record.trainer.train()
    return counts


CASES = {
    "full": (build_model, {"gradient_checkpointing": True}),
    "reentrant": (
        build_model,
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    ),
    "not checkpointed": (build_model, {}),
    "biases": (partial(build_model, mlp_bias=True), {"gradient_checkpointing": True}),
    "lora": (lambda: lora(build_model()), {"gradient_checkpointing": True}),
    "dora": (lambda: lora(build_model(), use_dora=True), {"gradient_checkpointing": True}),
    "packs": (
        build_model,
        {"gradient_checkpointing": True, "options": {"data_collator": DataCollatorWithFlattening()}},
    ),
    "gemma2": (partial(build_model, "gemma2", head_dim=4), {"gradient_checkpointing": True}),
    "phi3": (partial(build_model, "phi3"), {}),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("rung", [0, 3])
def test_the_training_is_stocks(trainer, name, rung):
    model, options = CASES[name]
    stock, ours = (trainer(model(), max_steps=2, **options) for _ in range(2))
    stock.trainer.train()
    counts = forced(ours, rung)
    assert counts["tiles"] >= 8 * len(ours.batches)
    assert counts["offloaded"] == (0 if rung else 2 * len(ours.batches))
    assert_same_training(ours, stock)


def test_so_is_that_of_pairs(assets, tokenizer, tmp_path):
    stock, ours = (
        build_trainer(assets.model, tokenizer, tmp_path, "dpo", gradient_checkpointing=True) for _ in range(2)
    )
    stock.trainer.train()
    assert forced(ours).keys() == {"tiles", "offloaded"}
    assert_same_training(ours, stock)


@pytest.mark.parametrize("fault", ["tiles out of order", "a stale input"])
def test_the_controls_differ(trainer, monkeypatch, fault):
    stock, ours = (trainer(max_steps=2, gradient_checkpointing=True) for _ in range(2))
    stock.trainer.train()
    in_tiles, to_host = tiles._in_tiles, offload._to_host
    if fault == "a stale input":
        monkeypatch.setattr(offload, "_to_host", lambda states: to_host(states.roll(1, 1)))
    else:
        monkeypatch.setattr(tiles, "_in_tiles", lambda *args: in_tiles(*args).roll(8, 1))
    forced(ours)
    with pytest.raises(AssertionError, match=r"loss|grad_norm"):
        assert_same_training(ours, stock)


@pytest.mark.parametrize("family", sorted(name.removesuffix("MLP") for name in KNOWN_MLPS))
def test_every_listed_mlp_treats_each_token_alone(family):
    """Under a version of transformers that lacks a family, its entry has no effect."""
    configs = {config.__name__: config for config in CONFIG_MAPPING.values() if config.__name__.startswith(family)}
    config = configs.get(f"{family}TextConfig") or configs[f"{family}Config"]
    module = pytest.importorskip(config.__module__.replace("configuration_", "modeling_"))
    own, cls = config(), getattr(module, f"{family}MLP")
    own.hidden_size, own.intermediate_size = 16, 32
    more = {"Qwen3_5": [32], "Gemma4Text": [0]}.get(family, [])
    layer, states = torch.nn.ModuleDict({"mlp": cls(own, *more).eval()}), torch.randn(2, 21, 16)
    assert tiles.known_mlp(layer) is layer.mlp
    with counting_savings() as counts:
        found = tiles.with_tiles(layer.mlp, 1, layer.mlp, states)
    assert counts["tiles"] == 7
    torch.testing.assert_close(found, layer.mlp(states))


def test_an_mlp_that_was_not_read_is_not_tiled(monkeypatch):
    layers = [build_model().model.layers[0] for _ in range(3)]
    changing(layers[0].mlp, lambda output: output - output.mean(1))
    changing(layers[1].mlp.up_proj, lambda output: output - output.mean(1))
    layers.append(build_model("mixtral").model.layers[0])
    assert [bool(tiles.known_mlp(layer)) for layer in layers] == [False, False, True, False]
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, states: states)
    assert tiles.known_mlp(layers[2]) is None


@pytest.mark.parametrize(
    "adapter",
    [
        partial(OFTConfig, coft=True, oft_block_size=8),
        partial(LoraConfig, alora_invocation_tokens=[5], init_lora_weights=False),
    ],
    ids=["OFT changes its weight", "aLoRA needs the model's call"],
)
def test_an_adapter_that_cannot_run_in_tiles_trains_as_stock(trainer, samples, adapter):
    data = [{**row, "input_ids": [3, 5, *row["input_ids"][2:]]} for row in samples()]
    config = partial(adapter, task_type="CAUSAL_LM", target_modules=["up_proj", "down_proj"])
    stock, ours = (trainer(get_peft_model(build_model(), config()), data, max_steps=2) for _ in range(2))
    stock.trainer.train()
    attach(ours.trainer, **ROOMY)
    with forcing(lambda ladder: ladder.lowest), counting_savings() as counts:
        ours.trainer.train()
    assert not counts["tiles"]
    assert_same_training(ours, stock)


def gradients(model, ids, saves, multiple=1):
    model.train().zero_grad()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(1)
    with Layers(model).saving(saves, multiple):
        model(ids, labels=ids).loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


IDS = torch.randint(3, 384, (1, 208), generator=torch.Generator().manual_seed(0))


def test_each_weight_gets_one_gradient():
    model, calls = build_model(), Counter()
    for name, weight in model.named_parameters():
        weight.register_hook(lambda _, name=name: calls.update([name]))
    gradients(model, IDS, Saves(tiled=2))
    assert calls == dict.fromkeys(dict(model.named_parameters()), 1)


def test_the_tiles_gradients_are_summed_in_float32(monkeypatch):
    """In bf16, 256 + 1 is 256. The first tile to come back brings the 256."""
    mlp, states = torch.nn.Linear(1, 1, bias=False).bfloat16(), torch.tensor([*[1.0] * 6, 0, 256]).view(1, 8, 1)

    def gradient():
        mlp.zero_grad()
        tiles.with_tiles(mlp, 1, mlp, states.bfloat16()).sum().backward()
        return mlp.weight.grad.item()

    assert gradient() == 262
    monkeypatch.setattr(tiles, "summing_gradients", lambda _, function: function)
    assert gradient() == 256


@pytest.mark.parametrize("autocast", [False, True])
def test_recomputing_replays_dropout_and_autocast(monkeypatch, autocast):
    """The reference runs the same tiles, and so draws the same masks, but keeps what they compute."""
    model, checkpoint = lora(build_model(), lora_dropout=0.3), tiles.checkpoint
    model.forward = torch.autocast("cpu", enabled=autocast)(model.forward)
    found = gradients(model, IDS, Saves(tiled=2, offloaded=2))
    monkeypatch.setattr(tiles, "checkpoint", lambda run, tile, **_: run(tile))
    expected = gradients(model, IDS, Saves(tiled=2))
    torch.testing.assert_close(found, expected)
    monkeypatch.setattr(tiles, "checkpoint", partial(checkpoint, preserve_rng_state=False))
    assert not torch.allclose(gradients(model, IDS, Saves(tiled=2)), expected, rtol=0.01)


def test_each_tile_meets_fp8s_multiple():
    to_float8(model := build_model(hidden_size=64, num_attention_heads=4))
    with cuda_shape_rule() as checked:
        assert gradients(model, IDS, Saves(tiled=2), multiple=16).isfinite().all()
        assert (32, 64) in checked
        with pytest.raises(RuntimeError, match=MISALIGNED):
            gradients(model, IDS, Saves(tiled=2))


@pytest.fixture
def one_sample(trainer, samples):
    return lambda length, **more: lambda: trainer(WIDE(), samples(1, length, length), max_steps=3, **ALONE, **more)


@pytest.mark.parametrize("foreseen", [False, True])
def test_a_sample_that_does_not_fit_checkpointed_trains_in_tiles(one_sample, foreseen):
    stock = on_a_small_gpu(one_sample(2000))
    capacity = int(0.45 * stock.gpu.most)
    ours = on_a_small_gpu(one_sample(2000), capacity, {"memory_limit": capacity} if foreseen else {})
    assert {plan.saves for plan in ours.plans} == {Saves(tiled=3)}
    assert bool(ours.gpu.refusals) != foreseen
    assert_same_training(ours, stock)
    with pytest.raises(SmartPadError, match="alone and with every layer checkpointed, needs"):
        on_a_small_gpu(one_sample(2000), capacity, {"checkpointing": "host"})


def test_one_that_fits_checkpointed_gets_none_once_that_is_known(one_sample):
    capacity = int(1.25 * on_a_small_gpu(one_sample(2000)).gpu.most)
    assert on_a_small_gpu(one_sample(2000), capacity, {"memory_limit": capacity}).plans[-1].saves.tiled == 0


@pytest.mark.parametrize(("length", "optimizer"), [(2500, "sgd"), (4000, "sgd"), (4000, "adamw_torch")])
def test_the_error_names_a_length_that_trains(one_sample, length, optimizer):
    one_sample, settings = partial(one_sample, optim=optimizer), {"memory_limit": "14MB"}
    with pytest.raises(SmartPadError, match="checkpointed and its MLP in tiles, needs") as raised:
        on_a_small_gpu(one_sample(length), settings=settings)
    longest = int(re.search(r"Lower the length limit to about (\d+)", str(raised.value))[1])
    assert on_a_small_gpu(one_sample(longest), 14e6, settings).gpu.refusals == 0
    with pytest.raises(SmartPadError):
        on_a_small_gpu(one_sample(int(1.6 * longest)), settings=settings)


def test_a_hook_that_only_watches_sees_every_token_of_an_mlp(trainer):
    ours, widths = trainer(max_steps=1), []
    mlp = ours.trainer.model.model.layers[0].mlp
    mlp.register_forward_hook(read_only(lambda _, args, output: ours.trains and widths.append(output.shape[1])))
    forced(ours)
    assert set(widths) == set(ours.layer_lengths)
