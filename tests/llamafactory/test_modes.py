"""Prediction, PPO, forks, and the engines that smartpad does not support."""

import contextlib
import json
import types
from dataclasses import dataclass

import pytest
import torch
from llamafactory.hparams import parser
from transformers import AutoTokenizer, HfArgumentParser

from harness.fp8 import MISALIGNED, cuda_shape_rule, to_float8
from smartpad_llamafactory import runs
from smartpad_plugin import ConfigError

PREDICTION = {"predict_with_generate": True, "max_new_tokens": 4, "do_sample": False}


def predictions(job, **options):
    keys = {"do_train": False, "do_predict": True, "dataset": None, "eval_dataset": "data", "max_samples": 11}
    run = job(llamafactory={**keys, **PREDICTION}, **options)
    record = run.run()
    lines = (run.folder / "out" / "generated_predictions.jsonl").read_text().splitlines()
    return record, [json.loads(line) for line in lines]


def test_prediction_is_aligned_and_keeps_its_order(job):
    record, ours = predictions(job, keys={"pad_to_multiple_of": 40})
    assert {batch["input_ids"].shape[1] for batch in record.eval_layer_batches} - {1} <= {40, 80, 120, 160}
    assert len(ours) == 11
    assert ours == predictions(job, stock=True)[1]


def test_generation_in_the_middle_of_training_is_padded_on_the_left(job):
    def prompts(**options):
        record = job(steps=1, evaluate=True, llamafactory=PREDICTION, **options).run()
        assert all(batch["attention_mask"][:, 0].all() for batch in record.batches)
        return [batch["attention_mask"] for batch in record.eval_layer_batches if batch["input_ids"].shape[1] > 1]

    assert all(mask[:, -1].all() for mask in prompts())
    assert not all(mask[:, -1].all() for mask in prompts(stock=True))


@pytest.mark.parametrize("active", [True, False])
def test_the_passes_of_ppo_are_aligned(job, assets, monkeypatch, active):
    """This host's PPO needs a TRL that the host itself excludes. So its real methods run without its constructor."""
    import trl.core
    from llamafactory.train.ppo.trainer import CustomPPOTrainer
    from trl import AutoModelForCausalLMWithValueHead

    from smartpad_plugin.run import Run

    def log_probabilities(logits, labels):
        return logits.log_softmax(-1).gather(2, labels[..., None])[..., 0]

    monkeypatch.setattr(trl.core, "logprobs_from_logits", log_probabilities, raising=False)
    other = job(steps=1, stock=True).run().trainer
    trainer = object.__new__(CustomPPOTrainer)
    model = AutoModelForCausalLMWithValueHead.from_pretrained(str(assets.model))
    to_float8(model)
    vars(trainer).update(args=other.args, accelerator=other.accelerator, data_collator=None, model=model)
    vars(trainer).update(config=types.SimpleNamespace(mini_batch_size=3), amp_context=contextlib.nullcontext())
    vars(trainer).update(processing_class=AutoTokenizer.from_pretrained(assets.model))
    if active:
        config = {"model_name_or_path": str(assets.model), "stage": "ppo", "do_train": True}
        runs.after_building(Run.start(config, "llamafactory", runs.new_log()), trainer)

    ids = torch.randint(3, 384, (3, 21))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    with cuda_shape_rule(), contextlib.nullcontext() if active else pytest.raises(RuntimeError, match=MISALIGNED):
        logprobs, _, values, masks = trainer.batched_forward_pass(model, ids[:, :9], ids[:, 9:], inputs)
        assert logprobs.shape == values.shape == masks.shape == (3, 20)
        (logprobs * masks).sum().backward()


def test_a_forks_keys_are_read_and_left_in_place(assets, said):
    @dataclass
    class ForkArguments:
        model_name_or_path: str = ""
        per_device_train_batch_size: int = 1
        sequence_parallel_size: int = 1
        alst_ulysses_degree: int | None = None

    config = {"model_name_or_path": str(assets.model), "sequence_parallel_size": 4, "pad_to_multiple_of": "auto"}
    (parsed,) = parser._parse_args(HfArgumentParser(ForkArguments), config)
    assert (parsed.sequence_parallel_size, parsed.alst_ulysses_degree) == (4, None)
    assert runs.run_of(parsed).facts.sharding.in_effect
    assert not any("does not shard" in line for line in said)


def test_the_v1_engine_is_told_of(assets, said, monkeypatch):
    from llamafactory.v1.config.arg_parser import get_args

    monkeypatch.setenv("USE_V1", "1")
    assert get_args({"model": str(assets.model)})[0].model == str(assets.model)
    assert any("v1 engine" in line and "Standing aside" in line for line in said)
    with pytest.raises(ConfigError, match="v1 engine"):
        get_args({"model": str(assets.model), "pad_to_multiple_of": "auto"})
