"""What the planner makes of whole runs. `harness.small_gpu` limits the CPU's memory; tests/gpu has a GPU's."""

import json
from functools import partial

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments, TrainerCallback

from harness.compare import assert_same_training
from harness.models import build_model
from harness.small_gpu import on_a_small_gpu
from harness.watch import Record
from smartpad_plugin import SmartPadError, attach
from smartpad_plugin.probe import loss_checks
from smartpad_plugin.step.costs import Costs

DEEP = partial(build_model, num_hidden_layers=6)
ROOMY = {"memory_limit": "1GB"}
ONE_BY_EIGHT = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}


def test_a_step_becomes_one_pass_where_that_shares_its_prompt(trainer, prompted):
    def build():
        return trainer(DEEP(), prompted(start=400)[::2], max_steps=3, gradient_checkpointing=True, **ONE_BY_EIGHT)

    stock = on_a_small_gpu(build)
    capacity = 4 * stock.gpu.most
    ours = on_a_small_gpu(build, capacity, {"memory_limit": capacity})
    last = [plan for plan in ours.plans if plan.step == 2]
    assert sum(plan.positions for plan in last) < 0.4 * 8 * 430
    assert max(plan.kept for plan in last) < 6, "it recomputes layers for that"
    assert ours.gpu.refusals == 0
    assert_same_training(ours, stock)


def test_two_runs_take_the_same_passes_whatever_the_clock_says(trainer, samples, monkeypatch):
    def build():
        return trainer(DEEP(), samples(64, 20, 300), max_steps=6, gradient_checkpointing=True, **ONE_BY_EIGHT)

    first = on_a_small_gpu(build, settings={"memory_limit": "16MB"})
    monkeypatch.setattr("time.perf_counter", partial(next, (float(tick**2) for tick in range(10**9))))
    second = on_a_small_gpu(build, settings={"memory_limit": "16MB"})
    assert len({plan.saves for plan in first.plans}) > 2
    assert [(plan.positions, plan.saves) for plan in first.plans] == [(p.positions, p.saves) for p in second.plans]


def test_a_first_step_of_many_samples_takes_no_more_passes_than_the_host(trainer, samples, tmp_path):
    ours = trainer(data=samples(96 * 3, 5, 30), per_device_train_batch_size=24, gradient_accumulation_steps=4)
    attach(ours.trainer, **ROOMY)
    ours.trainer.train()
    assert max(map(ours.steps.count, range(4))) <= 4
    assert json.loads((tmp_path / "smartpad_report.json").read_text())["retries"] == 0


class Thawing(TrainerCallback):
    """Only the last layer trains in the first three steps."""

    def on_step_begin(self, args, state, control, model, **_):
        for part in (model.model.embed_tokens, *model.model.layers[:-1]):
            part.requires_grad_(state.global_step >= 3)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_what_was_measured_is_forgotten_when_layers_thaw(trainer, samples, checkpointing):
    def build():
        options = {"options": {"callbacks": [Thawing()]}, "gradient_checkpointing": checkpointing}
        return trainer(DEEP(), samples(60, 100, 200), max_steps=5, **options)

    stock = on_a_small_gpu(build)
    capacity = int(0.9 * stock.gpu.most)
    ours = on_a_small_gpu(build, capacity, {"memory_limit": capacity})
    assert ours.gpu.refusals == 0
    assert next(plan for plan in ours.plans if plan.step == 3).predicted == float("inf")
    assert_same_training(ours, stock)


@pytest.mark.parametrize("offloads", [False, True])
def test_passes_do_not_grow_where_the_run_offloads_by_itself(trainer, monkeypatch, offloads):
    """Axolotl's offloading needs CUDA's streams, so only the finding is stood in for."""
    monkeypatch.setattr("smartpad_plugin.inspection.info.offloads", lambda _: offloads)
    ours = trainer(max_steps=3, gradient_checkpointing=True, **ONE_BY_EIGHT)
    attach(ours.trainer, **ROOMY)
    ours.trainer.train()
    assert (max(ours.layer_lengths) <= 64) == offloads


@pytest.mark.parametrize("foreseen", [False, True])
@pytest.mark.parametrize("loss", [{}, {"loss_type": "nll"}], ids=str)
def test_an_evaluation_is_split_although_trls_loss_cannot_weigh_labels(samples, tokenizer, tmp_path, loss, foreseen):
    def build():
        record, data = Record(), Dataset.from_list(samples(20, 200, 400))
        options = {"use_cpu": True, "bf16": False, "report_to": "none", "per_device_eval_batch_size": 12, **loss}
        parts = {"train_dataset": data, "eval_dataset": data, "processing_class": tokenizer}
        record.follow(trl.SFTTrainer(DEEP(), trl.SFTConfig(tmp_path, **options), **parts))
        return record

    stock = on_a_small_gpu(build, act=trl.SFTTrainer.evaluate)
    capacity = stock.gpu.most // 3
    ours = on_a_small_gpu(build, capacity, {"memory_limit": capacity} if foreseen else {}, trl.SFTTrainer.evaluate)
    assert bool(ours.gpu.refusals) != foreseen
    assert ours.result["eval_loss"] == pytest.approx(stock.result["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("custom", [False, True], ids=["a prediction", "an evaluation under an unknown loss"])
def test_a_batch_that_cannot_be_split_stops_before_it_passes_the_limit(trainer, samples, custom):
    def predict(built):
        return built.predict(samples(8, 300, 400))

    options = {"compute_loss_func": lambda output, *_, **__: output.logits.softmax(-1).square().sum()} if custom else {}
    build = partial(trainer, per_device_eval_batch_size=8, prediction_loss_only=custom, options=options)
    stock = on_a_small_gpu(build, act=predict)
    fitting = on_a_small_gpu(build, settings={"memory_limit": int(1.1 * stock.gpu.most)}, act=predict)
    assert fitting.result.metrics["test_loss"] == pytest.approx(stock.result.metrics["test_loss"], rel=1e-5)

    def fails(built):
        with pytest.raises(SmartPadError, match=r"8 rows of \d+ tokens.*`smartpad.memory_limit` allows.*batch size"):
            predict(built)

    capacity = stock.gpu.most // 2
    assert on_a_small_gpu(build, capacity, {"memory_limit": capacity}, fails).gpu.refusals == 0


@pytest.mark.parametrize(("rows", "length"), [(1, 2045), (3, 701), (128, 9), (8, 33)])
def test_soft_alignment_adds_no_mask_and_little_memory(trainer, samples, rows, length):
    def predict(built):
        return built.predict(samples(rows, length - (rows > 3), length))

    build = partial(trainer, per_device_eval_batch_size=rows)
    stock, ours = (on_a_small_gpu(build, settings=settings, act=predict) for settings in (None, {}))
    assert ours.gpu.most < 1.04 * stock.gpu.most
    control = on_a_small_gpu(build, settings={"pad_to_multiple_of": 16}, act=predict)
    assert control.gpu.most > 1.2 * stock.gpu.most


@pytest.mark.parametrize("saves", [False, True], ids=["as it is", "the control"])
def test_the_probe_of_a_loss_keeps_no_activations(trainer, samples, monkeypatch, saves):
    """A router's loss keeps the host's micro-batches, and is tried on a whole one."""
    peaks, check = [], loss_checks.PaddingInvarianceCheck.check
    if saves:
        monkeypatch.setattr(loss_checks, "_saving_nothing", lambda forward, *args, **kwargs: forward(*args, **kwargs))

    def measured(invariance):
        (gpu := torch.utils._python_dispatch._get_current_dispatch_mode_stack()[0]).recent = 0
        reason = check(invariance)
        peaks.append(gpu.recent)
        return reason

    monkeypatch.setattr(loss_checks.PaddingInvarianceCheck, "check", measured)
    model = partial(DEEP, "mixtral", output_router_logits=True)
    ours = on_a_small_gpu(
        lambda: trainer(model(), samples(12, 100, 200), max_steps=1), settings={"checkpointing": "host"}
    )
    assert (peaks[0] > 0.6 * ours.gpu.most) == saves


@pytest.mark.parametrize(
    "model",
    [
        partial(build_model, "qwen2_moe", shared_expert_intermediate_size=4096, moe_intermediate_size=8, num_experts=4),
        partial(build_model, "gpt2", n_inner=2048, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0),
        partial(build_model, "bloom"),
        lambda: get_peft_model(build_model(), LoraConfig(r=256, task_type="CAUSAL_LM", target_modules="all-linear")),
    ],
    ids=["a wide shared expert", "gpt2", "bloom", "a high rank"],
)
@pytest.mark.parametrize("is_fooled", [False, True], ids=["", "with an estimate that is far too low"])
def test_no_pass_goes_over_the_limit_in_a_model_unlike_llama(trainer, samples, monkeypatch, model, is_fooled):
    def build():
        return trainer(model(), samples(12, 280, 310), gradient_accumulation_steps=1, max_steps=3)

    stock = on_a_small_gpu(build)
    if is_fooled:
        monkeypatch.setattr(Costs, "peaks", lambda _, load, ladder, training: np.ones(3 * ladder.layers + 1))
    ours = on_a_small_gpu(build, settings={"memory_limit": (limit := int(0.45 * stock.gpu.most))})
    assert ours.gpu.most <= limit
    assert_same_training(ours, stock)


def test_generation_with_more_beams_is_not_taken_for_what_was_measured(tokenizer, samples, tmp_path):
    def build():
        record, options = Record(), {"predict_with_generate": True, "use_cpu": True, "report_to": "none"}
        arguments, collator = Seq2SeqTrainingArguments(tmp_path, **options), DataCollatorForSeq2Seq(tokenizer)
        record.follow(Seq2SeqTrainer(build_model(), arguments, collator, processing_class=tokenizer))
        return record

    def predict(built):
        built.predict(samples(8, 30, 40), max_new_tokens=2)
        with pytest.raises(SmartPadError, match=r"`smartpad\.memory_limit` allows"):
            built.predict(samples(8, 30, 40), max_new_tokens=2, num_beams=32)

    assert on_a_small_gpu(build, settings={"memory_limit": "6MB"}, act=predict).gpu.most <= 6e6


def test_the_log_says_that_the_batch_size_stays(trainer, said):
    attach(trainer(auto_find_batch_size=True).trainer)
    assert any("`auto_find_batch_size`" in line and "keeps the configured batch" in line for line in said)
