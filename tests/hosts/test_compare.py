"""The verdict of `smartpad compare` on the real host, which runs in this process so that a fault can be put in."""

import json
import os
import shutil
import sys
import traceback
from dataclasses import replace
from unittest import mock

import pytest
from accelerate import Accelerator
from click.testing import CliRunner
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer
from transformers.models.llama.modeling_llama import LlamaMLP

from harness.hosts import HOST, saving_in_this_process
from harness.watch import in_probe
from smartpad_plugin.cli import worker
from smartpad_plugin.cli.main import main
from smartpad_plugin.plugins import create_manager
from smartpad_plugin.trainer.steps.executor import Executor
from smartpad_plugin.trainer.steps.pass_builder import PassBuilder
from smartpad_plugin.trial.driver import driver_for

PRECISIONS = pytest.mark.parametrize("precision", ["float32", "bf16"])
PACKING = "neat_packing" if HOST == "llamafactory" else "sample_packing"
ON_INPUTS = "train_on_prompt" if HOST == "llamafactory" else "train_on_inputs"
MICRO_BATCH = "per_device_train_batch_size" if HOST == "llamafactory" else "micro_batch_size"


@pytest.fixture
def compare(monkeypatch, tmp_path):
    """Axolotl has no key for bf16 on a CPU, so the check for a GPU is stood in for."""
    monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)

    def train_here(task, folder, *_):
        with (
            mock.patch.object(Trainer, "train", Trainer.train),
            mock.patch.object(os, "environ", os.environ),
            mock.patch.dict(os.environ),
            mock.patch.multiple(sys, argv=["train"], stdout=sys.__stdout__, stderr=sys.__stderr__),
            saving_in_this_process(),
        ):
            return worker.train(
                driver_for(create_manager(), HOST), folder, task["config"], task["steps"], task["rounds_otherwise"]
            )

    def run(job, *words, steps=4):
        command = ["compare", str(job.write_config()), *map(str, words), "--steps", str(steps), "--out", str(tmp_path)]
        result = CliRunner().invoke(main, command, catch_exceptions=False)
        assert result.exit_code < 2, result.stderr
        return result.exit_code, json.loads((tmp_path / "compare.json").read_text())

    monkeypatch.setattr("smartpad_plugin.compare.comparison.run_task", train_here)
    return run


def with_dropout(job, precision="float32", **options):
    made = job(lora=True, optimizer="adamw_torch", learning_rate=5e-3, keys={"bf16": precision == "bf16"}, **options)
    return replace(made, **{HOST: {"lora_dropout": 0.5}})


@PRECISIONS
def test_a_run_with_dropout_is_found_the_same(compare, job, precision):
    status, saved = compare(with_dropout(job, precision))
    assert (status, saved["verdict"]["result"]) == (0, "same"), saved["verdict"]
    assert [(run["batching"], run["precision"]) for run in saved["runs"]] == [(None, precision), ("flatten", precision)]


RUNS = {
    "dpo": {"stage": "dpo"},
    "packs": {"keys": {PACKING: True}, "micro_batch": 2},
    "packs, all labelled": {"keys": {PACKING: True, ON_INPUTS: True}, "micro_batch": 2},
    "pretraining": {"stage": "pt"},
    **{stage: {"stage": stage} for stage in ("rm", "kto", "vision")},
    "orpo": {"stage": "dpo", "keys": {"pref_loss": "orpo"}} if HOST == "llamafactory" else {"stage": "orpo"},
}


@pytest.mark.parametrize("name", RUNS if os.environ.get("SMARTPAD_SWEEP") else ["dpo", "packs, all labelled"])
def test_both_sides_count_the_same_labels(compare, job, name):
    verdict = compare(job(learning_rate=1e-3, **RUNS[name]))[1]["verdict"]
    assert verdict["result"] == "same", verdict


def test_the_control_with_dropout_left_on_differs(compare, job, monkeypatch):
    monkeypatch.setattr("smartpad_plugin.compare.recorder.turn_dropout_off", lambda _: None)
    assert compare(with_dropout(job))[0] == 1


@PRECISIONS
def test_one_label_dropped_in_each_sample_is_found(compare, job, monkeypatch, precision):
    def build(builder, samples, *args, **kwargs):
        if not in_probe():  # Which would find it first, and keep the host's batches.
            labels = samples.tokens["labels"].clone()
            labels[(samples.starts + samples.lengths - 2).ravel()] = -100
            samples = replace(samples, tokens={**samples.tokens, "labels": labels})
        return original(builder, samples, *args, **kwargs)

    original = PassBuilder.build
    monkeypatch.setattr(PassBuilder, "build", build)
    status, saved = compare(with_dropout(job, precision))
    assert (status, saved["verdict"]["result"], saved["verdict"]["step"]) == (1, "different", 1)


SWEEP = os.environ.get("SMARTPAD_SWEEP")
FAULTS = {"halved": 0.5, "zeroed": 0.0, "from the wrong side": -1.0}
PAIRS = [(stage, precision) for stage in ("dpo", "kto", "rm") for precision in ("float32", "bf16")]


@pytest.mark.parametrize(
    ("stage", "precision"), PAIRS if SWEEP else [{"axolotl": ("dpo", "bf16")}.get(HOST, ("rm", "bf16"))]
)
def test_a_wrong_gradient_is_never_the_same(compare, job, monkeypatch, stage, precision):
    """At so low a rate the loss shows nothing. A pair's sides changing places turns its gradient round."""
    made = job(stage, lora=True, optimizer="adamw_torch", learning_rate=1e-6, keys={"bf16": precision == "bf16"})
    assert compare(made)[1]["verdict"]["result"] == "same"
    stock_backward = Accelerator.backward
    for factor in FAULTS.values():

        def backward(accelerator, loss, factor=factor, **kwargs):
            return stock_backward(accelerator, loss * (factor if in_executor() else 1), **kwargs)

        with mock.patch.object(Accelerator, "backward", backward):
            status, saved = compare(made)
        assert (status, saved["verdict"]["step"]) == (1, 1), (factor, saved["verdict"])
        assert saved["largest_loss_difference"] < 0.1


def in_executor():
    return any(frame.f_code is Executor.run_step.__code__ for frame, _ in traceback.walk_stack(None))


@pytest.mark.parametrize("seed", range(5 if SWEEP else 1))
@pytest.mark.parametrize("lora", [True, False] if SWEEP else [False])
def test_healthy_dpo_in_bf16_exits_with_0(compare, job, seed, lora):
    keys = {"bf16": True, "seed": seed}
    made = job("dpo", lora=lora, optimizer="adamw_torch", learning_rate=1e-3, micro_batch=2, keys=keys)
    status, saved = compare(made, steps=20 if SWEEP else 4)
    assert status == 0, saved["verdict"]
    assert saved["largest_differences"]["gradient"]["difference"] > 0


def test_the_counts_of_both_sides_show_where_the_work_went(compare, job):
    keys = {"smartpad": {"memory_limit": "4GB"}}
    stock, ours = compare(job(checkpointing=True, keys=keys))[1]["runs"]
    assert stock["recomputed_share"] == 1 > 0.5 > ours["recomputed_share"]
    assert stock["logits_per_step"] == sum(step["positions"] for step in stock["steps"]) / 4
    assert ours["logits_per_step"] == sum(step["supervised_tokens"] for step in stock["steps"]) / 4
    assert stock["passes_per_step"] == 2 > ours["passes_per_step"]


def test_a_loss_that_is_not_a_number_is_no_agreement(compare, job, assets, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(assets.model)
    model.model.norm.weight.data.fill_(float("nan"))
    model.save_pretrained(folder := shutil.copytree(assets.model, tmp_path / "model"))
    saved = compare(job(model=folder))[1]
    assert [step["loss"] for step in saved["runs"][0]["steps"]] == [None] * 4
    assert saved["verdict"]["result"] == "not judged"


def test_a_packed_stock_run_beside_an_unpacked_one_is_not_judged(compare, job):
    status, saved = compare(job(micro_batch=2), f"stock:{PACKING}=true")
    assert (status, saved["same_samples"], saved["verdict"]["result"]) == (0, False, "not judged")
    assert ([run["overrides"] for run in saved["runs"]], saved["differing_keys"]) == (
        [[f"{PACKING}=true"], []],
        [PACKING],
    )


def test_two_configs_with_the_same_steps_are_judged(compare, job):
    other = job(micro_batch=8, accumulation=1)
    status, saved = compare(
        replace(other, micro_batch=2, accumulation=4, folder=other.folder / "first"), other.write_config()
    )
    assert (status, saved["verdict"]["result"]) == (0, "same"), saved["verdict"]
    assert MICRO_BATCH in saved["differing_keys"]


def test_a_fixed_result_is_named_in_place_of_a_verdict(compare, job, assets, tmp_path, monkeypatch):
    """LLaMA-Factory's pretraining masks EOS if that pads. Axolotl's tiled MLP gets several rows wrong."""
    monkeypatch.setattr(LlamaMLP, "forward", LlamaMLP.forward)  # Axolotl replaces it for good.
    model, tokenizer = shutil.copytree(assets.model, tmp_path / "model"), AutoTokenizer.from_pretrained(assets.model)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(model)
    own = {"llamafactory": {"packing": False}, "axolotl": {"tiled_mlp": True, "tiled_mlp_num_shards": 2}}
    status, saved = compare(job("pt", model=model, **own))
    assert (status, saved["verdict"]["result"]) == (0, "not judged")
    assert "smartpad fixes a wrong result" in saved["verdict"]["summary"]
