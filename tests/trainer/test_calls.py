"""Removing the padding within each call, in a plain Trainer. `harness.flash` stands in for FlashAttention's kernels."""

import copy
import json
from collections import deque
from functools import partial

import pytest
import torch
from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening, Trainer

from harness.compare import assert_close_in_bf16, assert_same_training
from harness.families import tiny_model
from harness.flash import standing_in_for_flash, use_flash
from harness.models import build_model
from harness.small_gpu import SmallGpu
from harness.watch import in_probe
from smartpad_plugin import ConfigError, ModelSupport, attach, read_only
from smartpad_plugin.models.calls import Calls
from smartpad_plugin.models.runner import ModelSetup
from smartpad_plugin.patching import around
from smartpad_plugin.planning.rounding import Rounding
from smartpad_plugin.step.layout import StepLayout

ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5, "output_router_logits": True}
MIXTRAL = partial(build_model, "mixtral", **ROUTED)
FLATTEN = {"batching": "flatten"}


def token_losses(model, inputs):
    labels = inputs["labels"][:, 1:]
    logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits[:, :-1]
    return torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none"), labels != -100, logits


class Focal(Trainer):
    def compute_loss(self, model, inputs, **_):
        losses, labelled, logits = token_losses(model, inputs)
        return self.changed(((losses * (1 - (-losses).exp()) ** 2).sum(1) / labelled.sum(1)).mean(), logits)

    def changed(self, loss, logits):
        return loss


class ReadsAll(Focal):
    def changed(self, loss, logits):
        return loss + 0.1 * logits.logsumexp(-1).square().mean()


class ReadsAllLater(ReadsAll):
    def changed(self, loss, logits):
        return super().changed(loss, logits) if self.state.global_step >= 4 else loss


class ReadsDetached(Focal):
    def changed(self, loss, logits):
        return loss * logits.detach().std(-1).quantile(0.7)


class Twice(Focal):
    """Two calls with a gradient, whose flat rows would be equally long."""

    def compute_loss(self, model, inputs, **_):
        turned = {name: each.flip(0) for name, each in inputs.items()}
        turned["input_ids"] = turned["input_ids"].clamp(max=200)
        return super().compute_loss(model, inputs) * super().compute_loss(model, turned)


def assert_unpadded(ours, stock, share=0.8):
    assert [len(batch["input_ids"]) for batch in ours.batches] == [len(batch["input_ids"]) for batch in stock.batches]
    assert sum(each["input_ids"].numel() for each in ours.layer_batches) < share * sum(
        each["input_ids"].numel() for each in stock.layer_batches
    )


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_routers_loss_keeps_its_micro_batch_and_loses_padding_and_logits(both, samples, reentrant):
    options = {"gradient_checkpointing": reentrant is not None, "eval_strategy": "steps", "eval_steps": 4}
    options |= {"gradient_checkpointing_kwargs": {"use_reentrant": reentrant}, "options": {"eval_dataset": samples(9)}}
    stock, ours, line = both(MIXTRAL, **options)
    assert "batching = within each call" in line
    assert_unpadded(ours, stock)
    assert {len(batch["input_ids"]) for batch in ours.eval_layer_batches} == {1}
    assert sum(ours.output_positions) < 0.6 * sum(stock.output_positions)
    assert_same_training(ours, stock)


def test_a_routers_loss_over_packs_skips_the_output_layer(both):
    stock, ours, _ = both(MIXTRAL, options={"data_collator": DataCollatorWithFlattening()})
    assert sum(ours.output_positions) < 0.9 * sum(stock.output_positions)
    assert_same_training(ours, stock)


def test_in_bf16(both):
    stock, ours, _ = both(settings=FLATTEN, cls=Focal, bf16=True)
    assert_unpadded(ours, stock)
    assert_close_in_bf16(ours, stock)


@pytest.mark.parametrize("side", ["left", "right"])
def test_every_output_is_the_stock_one_at_real_positions(tokenizer, prompted, side):
    tokenizer.padding_side, model = side, MIXTRAL().eval()
    rows = [
        {**row, "input_ids": row["input_ids"][:100], "attention_mask": row["attention_mask"][:100]}
        for row in prompted()
    ]
    batch = tokenizer.pad(
        [{name: row[name] for name in ("input_ids", "attention_mask")} for row in rows], return_tensors="pt"
    )
    calls = Calls([ModelSetup({model: ModelSupport()})], StepLayout(Rounding(8, 8), True, shares="auto"))
    run, real = partial(model, **batch, output_hidden_states=True, logits_to_keep=30), batch["attention_mask"] == 1
    with torch.no_grad():
        expected = run()
        with calls.stepping(), calls.active(lambda rows, _: rows):
            found = run()
    assert 2 * calls.last.spans.total < real.numel()
    torch.testing.assert_close(found.logits[real[:, -30:]], expected.logits[real[:, -30:]], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(found.aux_loss, expected.aux_loss)
    for name, mask in (("hidden_states", real), ("router_logits", real.flatten())):
        for ours, stock in zip(found[name], expected[name], strict=True):
            torch.testing.assert_close(ours[mask], stock[mask], atol=1e-4, rtol=1e-4)


def test_generation_and_attention_weights_keep_their_rows(tokenizer, samples):
    tokenizer.padding_side, model, seen = "left", build_model(attention="eager").eval(), []
    batch = tokenizer.pad([{"input_ids": row["input_ids"]} for row in samples(4)], return_tensors="pt")
    calls = Calls([ModelSetup({model: ModelSupport()})], StepLayout(Rounding(8, 8), True))
    model.model.layers[0].register_forward_pre_hook(read_only(lambda _, args: seen.append(len(args[0]))))
    with torch.no_grad(), calls.stepping(), calls.active(lambda rows, _: rows):
        for use_cache in (True, False):
            model.generate(**batch, max_new_tokens=2, use_cache=use_cache)
        assert model(**batch, output_attentions=True).attentions[0].shape[0] == 4
        assert set(seen) == {4}
        model(**batch)
    assert seen[-1] == 1


def test_an_unrecognised_loss_keeps_its_rows_and_is_told_what_one_line_would_save(both, said):
    stock, ours, line = both(cls=Focal)
    assert "batching = host" in line
    assert ours.layer_lengths == stock.layer_lengths
    share = 1 - sum(int(each["attention_mask"].sum()) for each in stock.batches[:3]) / sum(
        each["attention_mask"].numel() for each in stock.batches[:3]
    )
    assert sum(f"{share:.0%} of the first step's positions are padding" in line for line in said) == 1


def test_with_that_line_it_trains_as_before(both, prompted):
    stock, ours, _ = both(settings=FLATTEN, cls=Focal, data=prompted())
    assert_unpadded(ours, stock, 0.65)
    assert_same_training(ours, stock)


@pytest.mark.parametrize(
    ("cls", "step", "how"),
    [(ReadsAll, 0, "in the probe"), (ReadsAllLater, 4, "a gradient there"), (ReadsDetached, 0, "in the probe")],
)
@pytest.mark.parametrize("bf16", [False, True])
def test_a_loss_that_reads_padding_stops_before_the_optimizer_steps(trainer, cls, step, how, bf16):
    record = trainer(cls=cls, max_steps=6, bf16=bf16)
    attach(record.trainer, **FLATTEN)
    with pytest.raises(ConfigError, match=f"reads padded positions.*{how}.*`smartpad.batching: host`"):
        record.trainer.train()
    assert record.trainer.state.global_step == step


@pytest.mark.parametrize("cls", [ReadsAllLater, ReadsDetached])
def test_the_controls_without_the_checks_train_otherwise(both, monkeypatch, cls):
    monkeypatch.setattr("smartpad_plugin.probe.loss_checks.GradientWatch.check", lambda *_: None)
    monkeypatch.setattr("smartpad_plugin.probe.loss_checks.PaddingInvarianceCheck._change", lambda *_: None)
    stock, ours, _ = both(settings=FLATTEN, cls=cls, max_steps=6)
    with pytest.raises(AssertionError, match="loss"):
        assert_same_training(ours, stock)


def test_the_loss_is_tried_once_a_micro_batch_has_padding(trainer, samples):
    data = samples(24, 40, 40) + samples(48)
    record = trainer(cls=ReadsDetached, data=data, max_steps=6)
    record.trainer._get_train_sampler = lambda *_: range(len(data))
    attach(record.trainer, **FLATTEN)
    with pytest.raises(ConfigError, match="reads padded positions"):
        record.trainer.train()
    assert record.trainer.state.global_step == 3
    assert {len(batch["input_ids"]) for batch in record.layer_batches} == {4}


def test_a_label_just_after_padding_keeps_its_rows(both, tokenizer, samples):
    tokenizer.padding_side = "left"
    stock, ours, _ = both(
        settings=FLATTEN, cls=Focal, options={"data_collator": DataCollatorForSeq2Seq(tokenizer)}, max_steps=6
    )
    assert {len(batch["input_ids"]) for batch in ours.layer_batches} >= {1, 4}
    assert_same_training(ours, stock)


@pytest.mark.usefixtures("reference_kernels")
@pytest.mark.parametrize("kind", ["sdpa", "flash", "hybrid"])
def test_checkpointed_layers_find_their_own_call_again(trainer, prompted, kind):
    def model():
        made = tiny_model("lfm2") if kind == "hybrid" else build_model()
        made.resize_token_embeddings(384, mean_resizing=False)
        return made

    records = []
    for active in (False, True):
        torch.manual_seed(0)
        records.append(
            record := trainer(model(), prompted(), Twice, gradient_checkpointing=True, learning_rate=1e-3, max_steps=2)
        )
        with standing_in_for_flash():
            if kind == "flash":
                use_flash(record.trainer)
            if active:
                attach(record.trainer, **FLATTEN)
            record.trainer.train()
    assert_unpadded(*reversed(records), share=0.95)
    assert_same_training(*reversed(records))


def test_a_known_loss_in_a_trainer_that_prepares_its_own_inputs(both):
    class Prepares(Trainer):
        def _prepare_inputs(self, inputs):
            inputs["labels"][0, :5] = -100
            return super()._prepare_inputs(inputs)

    stock, ours, line = both(cls=Prepares)
    assert "within each call" in line
    assert_unpadded(ours, stock)
    assert_same_training(ours, stock)


def test_a_known_loss_that_the_probe_finds_reading_padding_keeps_its_rows(both, monkeypatch, said):
    """As for a model whose balance loss takes no mask."""
    from transformers.models.mixtral import modeling_mixtral as code

    balance = code.load_balancing_loss_func
    monkeypatch.setattr(code, "load_balancing_loss_func", lambda *args: balance(*args[:3]))
    stock, ours, line = both(MIXTRAL)
    assert "the loss reads padding" in line
    assert ours.layer_lengths == stock.layer_lengths
    assert_same_training(ours, stock)


def test_the_report_counts_the_layers_work_and_the_probe_adds_nothing(trainer, prompted, tmp_path):
    record, probed = trainer(cls=Focal, data=prompted()), []
    attach(record.trainer, **FLATTEN)
    record.trainer.model.register_forward_pre_hook(read_only(lambda *_: probed.append(in_probe())))
    record.trainer.train()
    report = json.loads((tmp_path / "smartpad_report.json").read_text())
    assert (report["level"], report["batching"], report["positions"]) == ("call", "host", sum(record.layer_lengths))
    assert report["real_tokens"] == sum(int(batch["attention_mask"].sum()) for batch in record.batches)
    assert report["real_tokens"] - report["shared_tokens"] == record.real_tokens
    assert report["stock_positions"] == sum(batch["input_ids"].numel() for batch in record.batches)
    assert sum(probed) <= 16


def test_a_step_may_generate_and_copy_the_model_after_its_backward_pass(both):
    class Samples(Trainer):
        def training_step(self, model, *args, **kwargs):
            loss = super().training_step(model, *args, **kwargs)
            copy.deepcopy(model).generate(input_ids=torch.tensor([[5, 6, 7]]), min_new_tokens=9, max_new_tokens=9)
            assert model.config._attn_implementation == "sdpa"
            return loss

    stock, ours, _ = both(cls=Samples, max_steps=1, gradient_checkpointing=True)
    assert_unpadded(ours, stock)
    assert_same_training(ours, stock)


def test_a_hook_that_the_loss_puts_on_a_layer_gets_rows(both):
    class Taps(Focal):
        def compute_loss(self, model, inputs, **_):
            found = []
            with model.model.layers[0].register_forward_hook(lambda _, __, output: found.append(output)):
                return super().compute_loss(model, inputs) + found[0].square().mean()

    stock, ours, _ = both(settings=FLATTEN, cls=Taps, max_steps=2)
    assert_same_training(ours, stock)


@pytest.mark.parametrize("on_the_trainer", [True, False])
def test_a_loss_with_a_state_is_not_taken_for_one_that_reads_padding(both, said, on_the_trainer):
    class Scales(Focal):
        def changed(self, loss, logits):
            seen = vars(self if on_the_trainer else self.model).setdefault("seen", deque())
            seen.append(loss.item())
            return loss / len(seen)

    stock, ours, _ = both(settings=FLATTEN, cls=Scales, max_steps=2)
    assert any("it has a state" in line for line in said) != on_the_trainer
    assert_unpadded(ours, stock)
    if on_the_trainer:
        assert_same_training(ours, stock)


def test_a_loss_that_the_probe_cannot_run_is_refused_for_that(trainer):
    class Penalises(Focal):
        def changed(self, loss, logits):
            return loss + torch.autograd.grad(loss, self.model.model.norm.weight, retain_graph=True)[0].norm()

    record = trainer(cls=Penalises)
    attach(record.trainer, **FLATTEN)
    with pytest.raises(ConfigError, match=r"`smartpad.batching: flatten` cannot .* the probe failed"):
        record.trainer.train()


def test_a_micro_batch_that_keeps_its_rows_is_not_planned_like_a_flat_one(trainer, tokenizer):
    class InOrder(Trainer):
        def _get_train_sampler(self, *_):
            return range(20)

        def training_step(self, *args, **kwargs):
            return super().training_step(*args, **kwargs)

    def peak(**settings):
        tokenizer.padding_side, rows = "left", []
        for index, length in enumerate([120, 12, 12, 12] * 5):
            ids = [3 + (index * 7 + at) % 380 for at in range(length)]
            rows.append({"input_ids": ids, "labels": ids if index > 15 else [-100, *ids[1:]]})
        with SmallGpu(float("inf")) as gpu:
            options = {"max_steps": 5, "gradient_accumulation_steps": 1, "gradient_checkpointing": True}
            record = trainer(build_model(num_hidden_layers=6), rows, InOrder, **options)
            record.forget_batches()
            if settings:
                attach(record.trainer, **settings)
            record.trainer.train()
        return gpu.most

    limit = int(1.15 * peak())
    assert peak(memory_limit=limit) <= limit


@pytest.mark.parametrize("micro_batch", range(3))
def test_a_gradient_at_padding_in_any_micro_batch_stops_the_run_before_its_backward_pass_returns(trainer, micro_batch):
    """DeepSpeed steps its optimizer right after the last one."""

    class ReadsOnce(Focal):
        def changed(self, loss, logits):
            reads = len(returned) == 3 + micro_batch
            return loss + reads * logits.logsumexp(-1).square().mean()

    record, returned = trainer(cls=ReadsOnce), []
    around(record.trainer.accelerator, "backward", lambda backward, loss: returned.append(backward(loss)))
    attach(record.trainer, **FLATTEN)
    with pytest.raises(ConfigError, match="a gradient there"):
        record.trainer.train()
    assert len(returned) < 6


@pytest.mark.parametrize("last", ["copied", "skipped"])
def test_nor_does_it_slip_through_where_the_last_micro_batch_is_not_smartpads(trainer, last):
    def wrapper(original, model, inputs, *rest):
        if not record.trainer.accelerator.sync_gradients or record.trainer.state.global_step < 4:
            return original(model, inputs, *rest)
        return original(model, dict(inputs), *rest) if last == "copied" else torch.zeros(())

    record = trainer(cls=ReadsAllLater, max_steps=5)
    attach(record.trainer, **FLATTEN)
    around(record.trainer, "training_step", wrapper)
    with pytest.raises(ConfigError, match="a gradient there"):
        record.trainer.train()
    assert record.trainer.state.global_step == 4
