"""TRL's own trainers through `attach`. `harness.fp8` says what stands in for the GPU."""

import json
from dataclasses import replace
from functools import partial

import datasets
import peft
import pytest
import trl

from harness import data
from harness.compare import assert_close_in_bf16, assert_same_rewards, assert_same_training
from harness.fp8 import MISALIGNED, cuda_shape_rule, to_float8
from harness.metrics import changed_metrics, listed_in_docs
from harness.models import build_model
from harness.watch import Record, in_probe
from smartpad_plugin import attach, read_only
from smartpad_plugin.models.loss.objective import Pairs
from smartpad_plugin.passes.build import HostPass
from smartpad_plugin.probe.rehearsal import Rehearsal
from smartpad_plugin.trainer.attach import attachment_of
from tests.trainer.trl_jobs import OLD_TRL, PACKS, TrlPacks, build_trainer

KINDS = pytest.mark.parametrize("kind", ["sft", "dpo"])


@pytest.fixture
def build(assets, tokenizer, tmp_path):
    return partial(build_trainer, assets.model, tokenizer, tmp_path)


@KINDS
def test_the_training_is_trls_own(build, kind, said):
    stock = build(kind)
    stock.trainer.train()
    ours = build(kind)
    attach(ours.trainer, pad_to_multiple_of=40)
    ours.trainer.train()
    assert {length % 40 for length in ours.layer_lengths} == {0}
    assert_same_training(ours, stock)
    layout = "host" if kind == "dpo" and OLD_TRL else "flatten"
    assert any(f"batching = {layout}" in line for line in said)


@KINDS
def test_fp8_layers_are_found_in_the_model_and_pass(build, kind):
    ours, stock = build(kind), build(kind)
    for record in (ours, stock):
        to_float8(record.trainer.model)
    assert attach(ours.trainer, head_alignment=False).pad_to_multiple_of == 16
    with cuda_shape_rule() as checked:
        ours.trainer.train()
        assert checked
        with pytest.raises(RuntimeError, match=MISALIGNED):
            stock.trainer.train()


@pytest.mark.parametrize("kind", ["sft", "dpo", "reward"])
def test_each_logged_metric_is_trls_own_or_is_listed_in_the_docs(build, kind):
    arguments = {"include_num_input_tokens_seen": "non_padding", "per_device_eval_batch_size": 2}
    stock, ours = (build(kind, eval_strategy="steps", eval_steps=3, **arguments) for _ in range(2))
    attach(ours.trainer, tokens_per_pass="auto" if kind == "dpo" and OLD_TRL else 4096)
    for record in (stock, ours):
        record.trainer.train()
    assert len(ours.batches) < len(stock.batches) or (kind == "dpo" and OLD_TRL)
    assert changed_metrics(ours, stock).keys() <= listed_in_docs() - {"num_tokens", "num_input_tokens_seen"}


@pytest.mark.parametrize(("case", "on_inputs"), [*((each, False) for each in PACKS), ("bfd", True)])
def test_trls_packs_are_laid_out_under_its_own_loss_and_metrics(assets, tmp_path, said, case, on_inputs):
    jobs = [TrlPacks(assets.model, tmp_path, case, each, on_inputs) for each in (True, False)]
    stock, ours = (each.run() for each in jobs)
    assert len(ours.batches) == 20 < len(stock.batches)
    assert any("`packing_strategy: bfd` would keep them apart" in line for line in said) == (case == "wrapped")
    assert ours.logged("mean_token_accuracy")
    assert_same_training(ours, stock)
    assert changed_metrics(ours, stock).keys() <= listed_in_docs() | {"num_tokens"}
    assert 0.9 * stock.logged("num_tokens")[-1] < ours.logged("num_tokens")[-1] <= stock.logged("num_tokens")[-1]
    stock, ours = (replace(each, resumed=True).run() for each in jobs)
    assert len(ours.batches) == 13 < len(stock.batches)
    assert_same_training(ours, stock, resumed=True)


SHARING = {
    "sft": ("sft", {}),
    "reward": ("reward", {}),
    "orpo": ("orpo", {}),
    "cpo": ("cpo", {}),
    "simpo": ("cpo", {"loss_type": "simpo", "cpo_alpha": 0.0}),
}
if not OLD_TRL:  # Its DPOTrainer builds the rows after the collator.
    SHARING |= {
        "dpo": ("dpo", {}),
        "ipo": ("dpo", {"loss_type": ["ipo"], "learning_rate": 1e-4}),
        "dpo with the reference's results stored": ("dpo", {"precompute_ref_log_probs": True}),
        "dpo with a loss over the chosen tokens": ("dpo", {"loss_type": ["sigmoid", "sft"]}),
        "dpo with weights from the policy": ("dpo", {"use_weighting": True}),
        "dpo that discounts the longer answer's tail": ("dpo", {"ld_alpha": 0.5}),
    }


@pytest.mark.parametrize("case", SHARING)
def test_a_long_prompt_is_computed_once(build, case):
    kind, arguments = SHARING[case]
    start = " ".join(row["instruction"] for row in data.instructions(4, seed=1))
    stock, ours = (build(kind, start, eval_strategy="steps", eval_steps=3, **arguments) for _ in range(2))
    attach(ours.trainer)
    for record in (stock, ours):
        record.trainer.train()
    assert ours.real_tokens < 0.7 * stock.real_tokens
    assert_same_training(ours, stock)
    if kind not in ("sft", "reward"):
        assert_same_rewards(ours, stock)
    # Against stored results the first step's rewards are rounding errors, and so is which of two is higher.
    ties = {"rewards/accuracies"} if "precompute_ref_log_probs" in arguments else set()
    assert changed_metrics(ours, stock).keys() - ties <= listed_in_docs() - {"num_tokens"}


PAIRS = "reward" if OLD_TRL else "dpo"
LORA = {"peft_config": peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)}


@pytest.mark.parametrize("parts", [{}, {} if OLD_TRL else LORA])
def test_pairs_keep_their_gains_under_reentrant_checkpointing(build, parts):
    arguments = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    stock, ours, calls = *(build(PAIRS, parts=parts, **arguments) for _ in range(2)), []
    ours.trainer.model.register_forward_pre_hook(read_only(lambda *_: calls.append(in_probe())))
    attach(ours.trainer)
    for record in (stock, ours):
        record.trainer.train()
    assert ours.flattened
    assert sum(calls) <= 15
    assert_same_training(ours, stock)


def test_pairs_in_bf16(build, said):
    stock, ours = (build(PAIRS, bf16=True) for _ in range(2))
    attach(ours.trainer)
    for record in (stock, ours):
        record.trainer.train()
    assert "batching = flatten" in said[-2]
    assert_close_in_bf16(ours, stock, pairs=True)


@pytest.mark.parametrize("factor", [1.5, 100])
def test_in_bf16_the_probe_compares_the_loss_of_pairs(build, monkeypatch, blind, factor):
    scale = Pairs.scale
    monkeypatch.setattr(Pairs, "scale", lambda *args: factor * scale(*args))

    def regroups():
        ours = build(PAIRS, bf16=True, max_steps=1)
        attach(ours.trainer)
        ours.trainer.train()
        return attachment_of(ours.trainer).strategy.uses("regroup")

    assert not regroups()
    blind()
    assert regroups()


@pytest.mark.parametrize("kind", ["KTO", "GRPO", "RLOO"])
@pytest.mark.skipif(OLD_TRL, reason="this TRL's trainers keep their rows")
def test_trainers_that_need_their_micro_batch_lose_padding_within_each_call(assets, tokenizer, tmp_path, kind):
    rows = data.instructions(16, scale=20)
    rows = [
        {"prompt": row["instruction"] * 3 + "\n", "completion": row["output"], "label": at % 2 == 0}
        for at, row in enumerate(rows)
    ]
    arguments = {
        "use_cpu": True,
        "bf16": False,
        "optim": "sgd",
        "learning_rate": 0.005,
        "max_steps": 3,
        "beta": 0.1,
    }
    arguments |= {"per_device_train_batch_size": 8, "report_to": "none", "save_strategy": "no", "logging_steps": 1}
    parts = {"processing_class": tokenizer, "train_dataset": datasets.Dataset.from_list(rows)}
    if kind != "KTO":
        arguments |= {"num_generations": 4, "max_completion_length": 6}
        parts |= {"reward_funcs": data.reward, "train_dataset": parts["train_dataset"].select_columns("prompt")}
    records, scored = [Record(), Record()], [[], []]
    for record, sizes in zip(records, scored, strict=True):
        config = getattr(trl, f"{kind}Config")(tmp_path, **arguments)
        record.follow(getattr(trl, f"{kind}Trainer")(str(assets.model), args=config, **parts))
        embedding = record.trainer.ref_model.get_input_embeddings()
        embedding.register_forward_pre_hook(
            read_only(lambda _, args, own=sizes: own.append(args[0].numel() * (not in_probe())))
        )
        if record is records[0]:
            attach(record.trainer)
        record.trainer.train()
    ours, stock = (sum(batch["input_ids"].numel() for batch in each.layer_batches) for each in records)
    assert ours < (0.7 if kind == "KTO" else 0.45) * stock
    assert sum(scored[0]) < 0.8 * sum(scored[1])
    assert_same_training(*records, floor=1e-5)
    assert changed_metrics(*records).keys() - {"step_time"} <= listed_in_docs() - {"num_tokens"}


@pytest.mark.skipif(OLD_TRL, reason="this TRL's trainers keep their rows")
def test_grpo_computes_a_hybrids_prompt_once(tokenizer, tmp_path, reference_kernels):
    prompts = datasets.Dataset.from_list([{"prompt": row["instruction"] * 6} for row in data.instructions(8)])
    arguments = {"use_cpu": True, "bf16": False, "optim": "sgd", "learning_rate": 0.005, "max_steps": 2}
    arguments |= {"report_to": "none", "save_strategy": "no", "logging_steps": 1, "per_device_train_batch_size": 8}
    heads = {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    }
    stock, ours = Record(), Record()
    for record in (stock, ours):
        model = build_model("qwen3_5_text", layer_types=["linear_attention", "full_attention"], head_dim=8, **heads)
        config = trl.GRPOConfig(str(tmp_path), num_generations=4, max_completion_length=5, **arguments)
        record.follow(trl.GRPOTrainer(model, data.reward, config, prompts, processing_class=tokenizer))
        if record is ours:
            attach(record.trainer)
        record.trainer.train()
    report = json.loads((tmp_path / "smartpad_report.json").read_text())
    assert report["shared_tokens"] > 0.6 * report["real_tokens"]
    assert_same_training(ours, stock, floor=1e-6)


@pytest.mark.parametrize("factor", [1, 0.5, 0, -1])
def test_in_bf16_the_probe_compares_the_size_of_the_gradient_of_pairs(build, monkeypatch, factor):
    """The loss itself stays right."""
    run = Rehearsal._run

    def with_other_gradient(rehearsal, passes, setup):
        found = run(rehearsal, passes, setup)
        return found if isinstance(passes[0], HostPass) else found._replace(by_token=found.by_token * factor)

    monkeypatch.setattr(Rehearsal, "_run", with_other_gradient)
    ours = build(PAIRS, bf16=True, max_steps=1)
    attach(ours.trainer)
    ours.trainer.train()
    reason = attachment_of(ours.trainer).strategy.why_not("flatten")
    assert reason == (None if factor == 1 else "in the probe, the gradient changed with the layout")
