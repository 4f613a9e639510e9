"""What smartpad does not understand keeps the host's batches. Only a hard rule or a setting pads it."""

from functools import partial

import pytest
import torch
from transformers import (
    AutoModelForSequenceClassification,
    DataCollatorForSeq2Seq,
    DataCollatorWithPadding,
    LlamaForCausalLM,
    Trainer,
    default_data_collator,
)

from harness.compare import assert_same_training
from harness.fp8 import cuda_shape_rule, to_float8
from harness.models import as_class, build_model, changing
from harness.shrink import tiny_model
from smartpad_plugin import ConfigError, attach


def assert_same_batches(ours, stock):
    assert stock.batches
    for found, expected in zip(ours.batches, stock.batches, strict=True):
        tensors = [name for name, value in expected.items() if torch.is_tensor(value)]
        assert all(torch.equal(found[name], expected[name]) for name in tensors)


def classifier(classes=2, **config):
    settings = build_model().config
    settings.update({"num_labels": classes, **config})
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(settings)


class MeanOverPositions(Trainer):
    def compute_loss(self, model, inputs, **options):
        return model(**inputs).logits.pow(2).mean()


class PenalisesEveryPosition(LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, labels=None, **options):
        output = super().forward(input_ids, attention_mask, labels=labels, **options)
        if labels is not None:
            output.loss = output.loss + output.logits.pow(2).mean()
        return output


def centred_by_a_hook():
    model = build_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output - output.mean(1, keepdim=True))
    return model


def centred_by_a_layer():
    model = build_model()
    changing(model.model.layers[0].mlp, lambda output: output - output.mean(1, keepdim=True))
    return model


LONG_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
SEE_PADDING = {
    "a loss of the trainer's": ({"cls": MeanOverPositions}, "its own `compute_loss`"),
    "a loss of the model's": (
        {"model": partial(as_class, PenalisesEveryPosition)},
        "`PenalisesEveryPosition.forward` is code",
    ),
    "a hook": ({"model": centred_by_a_hook}, "centred_by_a_hook.<lambda>` may change"),
    "a layer": ({"model": centred_by_a_layer}, "the amount of padding changed"),
    "NEFTune": ({"neftune_noise_alpha": 15}, "NEFTune"),
    "RoPE": ({"model": partial(build_model, rope_parameters=LONG_ROPE, max_position_embeddings=16)}, "dynamic RoPE"),
}


@pytest.mark.parametrize("name", SEE_PADDING)
@pytest.mark.parametrize("batching", ["auto", "host"])
def test_a_soft_rule_adds_no_padding_that_could_be_seen(both, said, tokenizer, name, batching):
    options, reason = SEE_PADDING[name]
    collator = {"data_collator": DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=5)}
    stock, ours, _ = both(settings={"batching": batching}, options=collator, max_steps=2, **options)
    assert any("no further padding" in line and reason in line for line in said)
    assert_same_batches(ours, stock)
    assert_same_training(ours, stock)


@pytest.mark.parametrize("name", SEE_PADDING)
def test_a_multiple_that_is_set_pads_with_a_warning_and_does_change_these_runs(both, said, name):
    options, reason = SEE_PADDING[name]
    stock, ours, _ = both(settings={"pad_to_multiple_of": 48}, max_steps=2, **options)
    assert {length % 48 for length in ours.lengths} == {0}
    assert any(line.startswith("WARNING") and "padding may change" in line and reason in line for line in said)
    with pytest.raises(AssertionError):
        assert_same_training(ours, stock)


def test_a_hard_rule_pads_to_what_it_needs_alone(trainer, said):
    """`harness.fp8` says what stands in for the GPU. The 48 heads would ask for 48."""
    ours = trainer(build_model(num_attention_heads=48, hidden_size=96, head_dim=4), cls=MeanOverPositions)
    to_float8(ours.trainer.model)
    assert attach(ours.trainer).pad_to_multiple_of == 16
    with cuda_shape_rule() as checked:
        ours.trainer.train()
    assert checked
    assert any(length % 48 for length in ours.lengths)
    assert any(line.startswith("WARNING") and "the run would fail without" in line for line in said)


@pytest.mark.parametrize("model_type", ["cpmant", "prophetnet"])
def test_models_whose_attention_sees_padding(both, samples, model_type):
    data = [{name: [min(each, 127) for each in values] for name, values in row.items()} for row in samples()]
    stock, ours, _ = both(partial(tiny_model, model_type), data=data, max_steps=1)
    assert_same_batches(ours, stock)
    assert_same_training(ours, stock)


def test_a_classifier_keeps_the_pad_id_of_its_config(both, samples):
    data = [
        {"input_ids": [*row["input_ids"], *[7] * 61][:61], "labels": index % 2} for index, row in enumerate(samples())
    ]
    options = {"data": data, "options": {"data_collator": default_data_collator, "processing_class": None}}
    for settings, width in (({}, 61), ({"pad_to_multiple_of": 16}, 64)):
        stock, ours, _ = both(partial(classifier, pad_token_id=7), settings, **options)
        assert set(ours.lengths) == {width}
        assert ours.trainer.model.config.pad_token_id == 7
        assert_same_training(ours, stock)


class LabelsTheEnd:
    """Relies on the left padding of its tokenizer."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def __call__(self, rows):
        batch = self.tokenizer.pad([{"input_ids": row["input_ids"]} for row in rows], return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(torch.arange(batch["input_ids"].shape[1]).flip(0) > 1, -100)
        return batch


@pytest.mark.parametrize("settings", [{}, {"pad_to_multiple_of": 16}, {"padding_side": "right"}])
def test_an_unknown_collator_keeps_its_tokenizers_side(both, tokenizer, settings):
    tokenizer.padding_side = "left"
    stock, ours, _ = both(settings=settings, options={"data_collator": LabelsTheEnd(tokenizer)})
    assert not any((batch["labels"] == 0).any() for batch in ours.batches)
    assert_same_training(ours, stock)
    if not settings:
        assert_same_batches(ours, stock)


@pytest.mark.parametrize("settings", [{}, {"pad_to_multiple_of": 8}])
def test_classes_as_many_as_the_batch_is_wide(both, tokenizer, settings):
    data = [{"input_ids": [5 + index] * (9 - index % 3), "labels": [index % 2 * 1.0] * 9} for index in range(24)]
    collator = {"data_collator": DataCollatorWithPadding(tokenizer)}
    stock, ours, _ = both(partial(classifier, 9), settings, data=data, options=collator)
    assert 9 in stock.lengths
    assert max(ours.lengths) == (16 if settings else 9)
    assert_same_training(ours, stock)


def with_field(tokenizer, make):
    def collate(rows):
        batch = DataCollatorForSeq2Seq(tokenizer)(rows)
        return {**batch, "extra": make(batch["attention_mask"])}

    return {"data_collator": collate}


def test_a_field_of_the_users_is_padded_with_the_value_that_its_collator_uses(trainer, tokenizer):
    ours = trainer(options=with_field(tokenizer, lambda mask: torch.where(mask == 1, 0.5, -3.0))).trainer
    attach(ours, pad_to_multiple_of=64)
    for batch in ours.get_train_dataloader():
        assert batch["extra"].shape[1] == 64
        assert torch.equal(batch["extra"], torch.where(batch["attention_mask"] == 1, 0.5, -3.0))


@pytest.mark.parametrize(
    ("make", "lengths", "problem"),
    [
        (lambda mask: mask[:, 1:], {}, "in a way that smartpad cannot pad"),
        (lambda mask: mask[:, None] * mask[:, :, None], {}, "in a way that smartpad cannot pad"),
        (lambda mask: mask, {"shortest": 20, "longest": 20}, "cannot tell"),
    ],
)
def test_a_field_that_cannot_be_padded_stops_the_run_early(trainer, tokenizer, samples, make, lengths, problem):
    def build():
        return trainer(data=samples(**lengths), cls=MeanOverPositions, options=with_field(tokenizer, make)).trainer

    with pytest.raises(ConfigError, match=problem) as raised:
        attach(build(), pad_to_multiple_of=16)
    assert "`extra`" in str(raised.value)
    stock, ours = build(), build()
    attach(ours)
    first, expected = (next(iter(each.get_train_dataloader())) for each in (ours, stock))
    assert first["extra"].shape == expected["extra"].shape


def test_a_collator_that_changes_its_samples_gets_them_whole_each_time(trainer, tokenizer, samples):
    """Axolotl's pads the labels in the samples themselves, and LLaMA-Factory's pops the images."""

    def collate(rows):
        width = max(len(row["input_ids"]) for row in rows)
        for row in rows:
            row["labels"] += [-100] * (width - len(row["labels"]))
        inputs = tokenizer.pad([{"input_ids": row.pop("input_ids")} for row in rows], return_tensors="pt")
        return {**inputs, "labels": torch.tensor([row["labels"] for row in rows])}

    data = samples()
    ours = trainer(data=data, options={"data_collator": collate}, remove_unused_columns=False)
    attach(ours.trainer, pad_to_multiple_of=40, batching="host")
    ours.trainer.train()
    assert {batch["labels"].shape[1] % 40 for batch in ours.batches} == {0}
    assert data == samples()
