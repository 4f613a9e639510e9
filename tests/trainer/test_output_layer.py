"""`skip_unlabelled`: the output layer reads only the labelled positions, a chunk at a time."""

from functools import partial

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutputWithPast

from harness.compare import assert_same_training
from harness.fp8 import cuda_shape_rule
from harness.models import as_class, build_model, changing
from smartpad_plugin import ConfigError, ModelSupport, attach, read_only
from smartpad_plugin.models.loss import cross_entropy
from smartpad_plugin.models.loss.output_layer import loss_in_chunks
from smartpad_plugin.models.parts import unwrap_model
from smartpad_plugin.passes.build import Targets
from smartpad_plugin.plugins import create_manager

LARGE_LOGITS = {"initializer_range": 0.3, "tie_word_embeddings": False}


def lora(**options):
    return get_peft_model(build_model(), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options))


MODELS = {
    "plain": build_model,
    "tied": partial(build_model, tie_word_embeddings=True),
    "bias": partial(build_model, "phi", head_dim=4),
    "soft cap": partial(build_model, "gemma2", head_dim=8, final_logit_softcapping=2.0, **LARGE_LOGITS),
    "multiplied": partial(build_model, "cohere", logit_scale=0.25, **LARGE_LOGITS),
    "divided": partial(build_model, "granite", logits_scaling=4.0, **LARGE_LOGITS),
    "frozen": partial(lora, target_modules="all-linear"),
    "with an adapter": partial(lora, target_modules=["q_proj", "lm_head"]),
    "saved by PEFT": partial(lora, target_modules=["q_proj"], modules_to_save=["lm_head"]),
}


@pytest.fixture(autouse=True)
def chunks(monkeypatch):
    """Makes chunks of 128 positions, and lists the size of each that trains."""
    sizes, finish = [], cross_entropy.finish_logits
    monkeypatch.setattr(cross_entropy, "CHUNK_BYTES", (1, 1))
    monkeypatch.setattr(cross_entropy, "finish_logits", lambda x, how: (sizes.append(len(x)), finish(x, how))[1])
    return sizes


@pytest.fixture
def data(samples):
    return samples(12, shortest=40, longest=120)


def assert_skipped(record):
    """Each pass gave the output layer its labelled positions, and less than one multiple more."""
    labels = [int((batch["labels"][:, 1:] != -100).sum()) for batch in record.batches]
    assert all(0 < read - count <= 16 for read, count in zip(record.output_positions, labels, strict=True))
    assert sum(record.output_positions) < 0.9 * record.real_tokens


@pytest.mark.parametrize("name", MODELS)
def test_the_training_is_the_stock_trainers(both, data, chunks, name):
    stock, ours, _ = both(MODELS[name], {"skip_unlabelled": True}, data=data, max_steps=2)
    assert_skipped(ours)
    assert max(chunks) == 128 < max(ours.output_positions)
    assert_same_training(ours, stock)


@pytest.mark.parametrize("settings", [{"batching": "regroup"}, {"packing": True, "max_length": 256}], ids=str)
def test_in_padded_rows_and_in_packs(trainer, data, settings):
    full, ours = (trainer(data=data, max_steps=2) for _ in range(2))
    for record in (full, ours):
        attach(record.trainer, skip_unlabelled=record is ours, **settings)
        record.trainer.train()
    assert_skipped(ours)
    assert full.output_positions == [batch["input_ids"].numel() for batch in full.batches]
    assert_same_training(ours, full)


def test_in_bf16(both, data):
    stock, ours, _ = both(data=data, max_steps=2, bf16=True)
    assert_skipped(ours)
    np.testing.assert_allclose(ours.logged("loss"), stock.logged("loss"), rtol=1e-3)
    np.testing.assert_allclose(ours.logged("grad_norm"), stock.logged("grad_norm"), rtol=1e-2)


@pytest.mark.parametrize("name", ["plain", "bias", "soft cap", "with an adapter"])
@pytest.mark.parametrize(("weight", "size"), [(1e-7, 1), (1e-2, 300)], ids=["small gradients", "large states"])
def test_float16_neither_underflows_nor_overflows(name, weight, size):
    """A CPU Trainer has no float16 mode, so the layer is run by hand, as autocast and a scaler would."""
    model, ids = (
        unwrap_model(MODELS[name]()),
        torch.randint(3, 384, (1, 300), generator=torch.Generator().manual_seed(0)),
    )
    targets, layer = Targets(torch.arange(299), ids[0, 1:], torch.full((299,), weight), 299), model.lm_head
    support = create_manager().hook.smartpad_model_support(model=model)
    trained = [each for each in layer.parameters() if each.requires_grad]
    states = torch.randn(1, 300, 48, generator=torch.Generator().manual_seed(0))
    states[..., 0] = size  # Pretrained models have such features.
    for each in layer.parameters():
        each.data[..., 0] /= size
    changing(model.model, lambda output: type(output)(states.requires_grad_()))

    def gradients(half):
        with torch.autocast("cpu", torch.float16, half), loss_in_chunks(model, targets, support):
            loss = model(ids, labels=ids).loss
        return torch.autograd.grad(loss * 0.1 / weight, [states, *trained])

    for found, expected in zip(gradients(half=True), gradients(half=False), strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=["under autocast", "in bf16"])
@pytest.mark.parametrize("name", ["bias", "with an adapter"])
def test_many_chunks_round_a_weights_gradient_no_more_than_one(monkeypatch, name, weights):
    model, count = unwrap_model(MODELS[name]()).to(weights), 100 * 128
    generator, layer = torch.Generator().manual_seed(0), model.lm_head
    ids, states = torch.randint(3, 30, (1, count + 1), generator=generator), torch.randn(48, generator=generator)
    states = (states + torch.randn(1, count + 1, 48, generator=generator)).bfloat16()
    targets = Targets(torch.arange(count), ids[0, 1:], torch.full((count,), 1 / count), count)
    trained = [each for each in layer.parameters() if each.requires_grad]
    changing(model.model, lambda output: type(output)(states.to(layer.weight.dtype)))

    def gradients(half=True):
        with torch.autocast("cpu", torch.bfloat16, half), loss_in_chunks(model, targets, ModelSupport()):
            loss = model(ids[:, :1], labels=ids).loss
        return torch.autograd.grad(loss, trained)

    chunked = gradients()
    monkeypatch.undo()
    at_once = gradients()
    model.float()
    for many, one, exact in zip(chunked, at_once, gradients(half=False), strict=True):
        assert many.dtype == weights
        assert (many - exact).norm() < 1.25 * (one - exact).norm()


def test_an_output_layer_in_fp8_gets_aligned_chunks(trainer, data):
    """`harness.fp8` says what stands in for the GPU."""
    from torchao.float8 import convert_to_float8_training

    record = trainer(convert_to_float8_training(build_model()), data, max_steps=1)
    attach(record.trainer, skip_unlabelled=True)
    with cuda_shape_rule() as checked:
        record.trainer.train()
    assert (128, 48) in checked
    assert_skipped(record)


def test_a_step_without_any_label_teaches_nothing(trainer, samples):
    record = trainer(data=[{**row, "labels": [-100] * len(row["labels"])} for row in samples()], max_steps=1)
    attach(record.trainer, skip_unlabelled=True)
    before = record.weights.clone()
    record.trainer.train()
    assert record.logged("loss") == [0]
    assert torch.equal(record.weights, before)
    assert sum(record.output_positions) < record.real_tokens / 4


class DoublesItsLogits(LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, labels=None, **options):
        logits = 2 * super().forward(input_ids, attention_mask, **options).logits
        loss = None if labels is None else self.loss_function(logits, labels, self.vocab_size, **options)
        return CausalLMOutputWithPast(loss, logits)


def with_a_hook_that_reads_logits():
    model = build_model()
    model.register_forward_hook(read_only(lambda _, __, output: output.logits.shape and None))
    return model


@pytest.mark.parametrize(
    ("model", "reason"),
    [(partial(as_class, DoublesItsLogits), "no plugin describes"), (with_a_hook_that_reads_logits, "forward hook")],
)
def test_it_steps_aside_and_says_why(both, said, vouch, model, reason):
    stock, ours, _ = both(model)
    assert any("skip_unlabelled = false" in line and reason in line for line in said)
    assert ours.flattened
    assert_same_training(ours, stock)
    with pytest.raises(ConfigError, match=f"`smartpad.skip_unlabelled: true`.*{reason}"):
        both(model, {"skip_unlabelled": True})


def test_the_control_without_the_probe_is_wrong(both, blind, vouch):
    blind("check_route")
    stock, ours, _ = both(partial(as_class, DoublesItsLogits))
    with pytest.raises(AssertionError, match="loss"):
        assert_same_training(ours, stock)


def test_metrics_get_their_logits(trainer, data):
    options = {"eval_dataset": data, "compute_metrics": lambda found: {"mean": found.predictions[:, :40].mean()}}
    stock, ours = trainer(options=options), trainer(options=options)
    attach(ours.trainer, skip_unlabelled=True)
    assert ours.trainer.evaluate()["eval_mean"] == pytest.approx(stock.trainer.evaluate()["eval_mean"], rel=1e-4)


class Fused(LlamaForCausalLM):
    """Stands in for cut-cross-entropy, which needs a GPU: the loss comes from the weight, and no logits are made."""

    def forward(self, input_ids=None, attention_mask=None, labels=None, num_items_in_batch=None, **options):
        if labels is None:
            return super().forward(input_ids, attention_mask, **options)
        hidden = self.model(input_ids, attention_mask=attention_mask, **options)[0]
        if torch.is_grad_enabled():
            self.read.append(hidden.shape[:2].numel())
        logits = hidden @ self.lm_head.weight.T
        return CausalLMOutputWithPast(self.loss_function(logits, labels, self.vocab_size, num_items_in_batch))


def fused():
    model = as_class(Fused)
    model.read = []
    return model


def test_a_fused_loss_stays_and_gets_the_labelled_positions(both, vouch, data):
    stock, ours, _ = both(fused, data=data, max_steps=2)
    assert not ours.output_positions
    ours.output_positions = ours.trainer.model.read[-len(ours.batches) :]  # The first are the probe's.
    assert_skipped(ours)
    assert_same_training(ours, stock)


def test_under_a_fused_mean_samples_stay_in_their_micro_batch(trainer, vouch, data):
    stock, ours, forced = (trainer(fused(), data, max_steps=2) for _ in range(3))
    for record in (stock, ours, forced):
        record.trainer.model_accepts_loss_kwargs = False
    attach(ours.trainer)
    stock.trainer.train()
    ours.trainer.train()
    assert ours.flattened
    assert len(ours.batches) == len(stock.batches)
    assert_same_training(ours, stock)
    attach(forced.trainer, batching="regroup")
    with pytest.raises(ConfigError, match="takes no weights"):
        forced.trainer.train()
