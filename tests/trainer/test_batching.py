from functools import partial

import datasets
import numpy as np
import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model

from harness.compare import assert_same_training, samples_in
from harness.models import build_model
from harness.shrink import tiny_model
from smartpad_plugin import ConfigError, attach

LAYOUTS = pytest.mark.parametrize("layout", ["flatten", "regroup"])


def lora():
    return get_peft_model(build_model(), LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))


def assert_laid_out(ours, stock, layout):
    assert ours.flattened == (layout == "flatten")
    assert samples_in(ours.batches) != samples_in(stock.batches)
    assert ours.padding < stock.padding


def by_step(record):
    passes = list(zip(record.steps, record.batches, strict=True))
    return [[batch for at, batch in passes if at == step] for step in range(record.steps[-1] + 1)]


@LAYOUTS
@pytest.mark.parametrize("model", [build_model, lora])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_full_and_lora_with_and_without_checkpointing(both, layout, model, reentrant):
    checkpointing = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    stock, ours, _ = both(model, {"batching": layout}, **({} if reentrant is None else checkpointing))
    assert ours.padding < stock.padding
    assert_same_training(ours, stock)


@LAYOUTS
@pytest.mark.parametrize("multiple", [1, 16, 20])
@pytest.mark.parametrize("budget", ["auto", None])
def test_each_step_keeps_its_samples_and_nothing_outgrows_the_host(trainer, samples, layout, multiple, budget):
    host, ours = (trainer(data=samples(36), max_steps=9) for _ in range(2))
    for record, batching in ((host, "host"), (ours, layout)):
        attach(record.trainer, batching=batching, pad_to_multiple_of=multiple, tokens_per_pass=budget)
        record.trainer.train()
    assert {length % multiple for length in ours.lengths} == {0}
    assert ours.padding < host.padding
    largest = 0
    for theirs, step in zip(by_step(host), by_step(ours), strict=True):
        largest = max(0 if budget is None else largest, *(batch["input_ids"].numel() for batch in theirs))
        assert sorted(samples_in(step)) == sorted(samples_in(theirs))
        assert max(batch["input_ids"].numel() for batch in step) <= largest


@LAYOUTS
def test_streaming_data(both, samples, layout):
    stream = datasets.Dataset.from_list(samples()).to_iterable_dataset()
    stock, ours, line = both(settings={"batching": layout}, data=stream, max_steps=7)
    assert layout in line
    assert_laid_out(ours, stock, layout)
    assert_same_training(ours, stock)


@LAYOUTS
def test_left_padding_with_rotary_positions(both, tokenizer, samples, layout):
    tokenizer.padding_side = "left"
    data = [{**row, "labels": [-100, *row["labels"][1:]]} for row in samples()]
    stock, ours, line = both(settings={"batching": layout}, data=data)
    assert layout in line
    assert_laid_out(ours, stock, layout)
    assert_same_training(ours, stock)


def test_left_padding_gets_positions_that_skip_it(both, samples):
    data = [{**row, "labels": [-100, *row["labels"][1:]]} for row in samples()]
    learned_positions = partial(build_model, "gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    stock, ours, line = both(learned_positions, {"padding_side": "left"}, data=data)
    assert "within each call" in line
    assert ours.flattened
    assert all(batch["attention_mask"][:, -1].all() for batch in ours.batches)
    assert_same_training(ours, stock)


def test_evaluation_loss_is_flattened_and_predictions_are_not(trainer, samples):
    stock, ours = (trainer(options={"eval_dataset": samples(11, seed=1)}) for _ in range(2))
    attach(ours.trainer, pad_to_multiple_of=1)
    assert ours.trainer.evaluate()["eval_loss"] == pytest.approx(stock.trainer.evaluate()["eval_loss"], rel=1e-6)
    assert len(ours.eval_batches[-1]["input_ids"]) == 1 < len(stock.eval_batches[-1]["input_ids"])
    found, expected = (record.trainer.predict(samples(11, seed=1)) for record in (ours, stock))
    np.testing.assert_array_equal(found.predictions, expected.predictions)
    np.testing.assert_array_equal(found.label_ids, expected.label_ids)


def test_batches_without_padding_are_passed_on_as_they_are(both, samples):
    stock, ours, _ = both(data=samples(shortest=32, longest=32))
    assert [batch["input_ids"].tolist() for batch in ours.batches] == [b["input_ids"].tolist() for b in stock.batches]


def test_an_extra_field_keeps_the_hosts_micro_batches(both, samples):
    data = [
        {**row, "position_ids": list(range(5, 5 + len(row["input_ids"])))} for row in samples(shortest=9, longest=9)
    ]
    stock, ours, line = both(data=data)
    assert "within each call of the model, since the batches hold more than plain text (position_ids)" in line
    assert_same_training(ours, stock)


def test_prompt_tuning_is_not_flattened(both):
    stock, ours, line = both(
        lambda: get_peft_model(build_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    )
    assert "row by row" in line
    assert_same_training(ours, stock)


def test_the_users_length_grouping_decides_what_a_step_holds(both):
    stock, ours, line = both(train_sampling_strategy="group_by_length")
    assert "batching = flatten" in line
    assert_same_training(ours, stock)


@pytest.mark.parametrize("batching", ["auto", "host"])
@pytest.mark.parametrize(
    "kind", [list, datasets.Dataset.from_list, lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset()]
)
def test_length_buckets_give_few_shapes(both, samples, said, batching, kind):
    settings = {"length_buckets": 2, "batching": batching, "pad_to_multiple_of": 8}
    stock, ours, _ = both(settings=settings, data=kind(samples(48, longest=120)), max_steps=8)
    assert len({batch["input_ids"].shape for batch in ours.batches}) == 2 < len(set(stock.lengths))
    assert any(f"length_buckets: {min(ours.lengths)}, {max(ours.lengths)} " in line for line in said)
    assert_same_training(ours, stock)


def test_length_buckets_need_data_that_can_be_read(trainer, samples):
    class Once(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(samples())

    with pytest.raises(ConfigError, match="length_buckets"):
        attach(trainer(data=Once()).trainer, length_buckets=2)


def test_at_the_end_of_learned_positions_a_soft_rule_gives_way_and_a_setting_stops_early(both, trainer, samples):
    model = partial(build_model, "gpt2", max_position_embeddings=50, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    data = samples(shortest=47, longest=50)
    stock, ours, _ = both(model, {"batching": "host"}, data=data)
    assert max(ours.lengths) == 50
    assert_same_training(ours, stock)
    with pytest.raises(ConfigError, match="only 50 learned positions"):
        attach(trainer(model(), data).trainer, pad_to_multiple_of=8)


@LAYOUTS
@pytest.mark.parametrize("model", [build_model, lora])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_bf16_training_is_the_same_within_its_rounding(both, layout, model, weights):
    stock, ours, _ = both(lambda: model().to(weights), {"batching": layout}, bf16=True)
    assert_laid_out(ours, stock, layout)
    assert sum(ours.output_positions) < ours.real_tokens
    np.testing.assert_allclose(ours.logged("loss"), stock.logged("loss"), rtol=2e-3)
    np.testing.assert_allclose(ours.logged("grad_norm"), stock.logged("grad_norm"), rtol=2e-2)
    before = torch.cat([weight.detach().flatten() for weight in model().to(weights).parameters()]).float()
    found, expected = (record.weights.float() - before for record in (ours, stock))
    # A weight in bfloat16 moves by whole steps, so rounding decides whether a small update shows.
    assert (found - expected).norm() < (0.05 if weights == torch.float32 else 0.25) * expected.norm()


def test_the_tail_of_a_flat_row_is_sound_where_the_pad_embedding_is_zero(both):
    """Gemma 3n divides by the size of a state, which is zero for a pad token that attends only to itself."""

    def model():
        built = tiny_model("gemma3n_text")
        for table in (built.model.embed_tokens, built.model.embed_tokens_per_layer):
            table.weight.data[0] = 0
        return built

    data = [{"input_ids": [5 + n] * (9 + n), "labels": [5 + n] * (9 + n)} for n in range(12)]
    stock, ours, _ = both(model, {"batching": "flatten"}, data=data, max_steps=1, per_device_train_batch_size=1)
    assert ours.flattened
    assert ours.padding
    assert ours.weights.isfinite().all()
    assert_same_training(ours, stock)
