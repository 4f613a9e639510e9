import copy

import pytest
from transformers import DataCollatorForLanguageModeling, DataCollatorForSeq2Seq

from harness.models import build_model
from smartpad_plugin import ConfigError, attach


@pytest.mark.parametrize(("setting", "multiple"), [("auto", 16), (20, 20), (None, 1)])
def test_lengths_follow_the_setting_and_the_loss_stays(trainer, setting, multiple):
    stock, ours = trainer(), trainer()
    assert attach(ours.trainer, pad_to_multiple_of=setting, batching="host").pad_to_multiple_of == multiple
    stock.trainer.train()
    ours.trainer.train()
    assert ours.lengths == [-(-length // multiple) * multiple for length in stock.lengths]
    assert ours.logged("loss") == pytest.approx(stock.logged("loss"), abs=1e-5)


@pytest.mark.parametrize("collator", [None, lambda t: DataCollatorForLanguageModeling(t, False, pad_to_multiple_of=64)])
def test_other_collators_are_aligned_too(trainer, tokenizer, samples, collator):
    data = [{"input_ids": row["input_ids"]} for row in samples()] if collator else samples()
    host = collator and collator(tokenizer)
    ours = trainer(data=data, options={"data_collator": host})
    attach(ours.trainer, pad_to_multiple_of=10, batching="host")
    ours.trainer.train()
    assert {length % 10 for length in ours.lengths} == {0}
    assert max(ours.lengths) == 60
    assert host is None or host.pad_to_multiple_of == 64


def test_a_collator_set_after_attaching_is_aligned(trainer, tokenizer):
    ours = trainer()
    attach(ours.trainer)
    ours.trainer.data_collator = DataCollatorForSeq2Seq(tokenizer)
    assert {batch["input_ids"].shape[1] % 16 for batch in ours.trainer.get_train_dataloader()} == {0}


def test_padding_that_has_labels_keeps_its_amount(trainer, tokenizer):
    def run(active):
        collator = DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8, label_pad_token_id=0)
        record = trainer(options={"data_collator": collator})
        attach(record.trainer, enabled=active)
        record.trainer.train()
        return record

    stock, ours = run(False), run(True)
    assert ours.lengths != stock.lengths
    assert ours.logged("loss") == pytest.approx(stock.logged("loss"), abs=1e-5)


def test_learned_positions_are_never_passed(trainer, samples):
    ours = trainer(build_model("gpt2", max_position_embeddings=56), samples(longest=56))
    attach(ours.trainer, batching="host")
    ours.trainer.train()
    assert max(ours.lengths) == 56


def test_rank_zero_alone_logs_the_decision(trainer, said, monkeypatch):
    first, second = trainer(), trainer()
    attach(first.trainer, pad_to_multiple_of=20)
    assert said[0].startswith("INFO smartpad: removes the padding")
    assert said[1] == "INFO smartpad: pad_to_multiple_of = 20"
    assert "attention heads: 12, from num_attention_heads" in said[2]
    assert any(line.startswith("WARNING") for line in said)
    said.clear()
    monkeypatch.setenv("RANK", "1")
    attach(second.trainer, pad_to_multiple_of=20)
    assert said == []


def test_attaching_twice(trainer):
    ours = trainer().trainer
    assert attach(ours) is attach(ours)
    with pytest.raises(ConfigError, match="already attached"):
        attach(ours, pad_to_multiple_of=8)


def test_bad_arguments_leave_the_trainer_alone(trainer):
    ours = trainer().trainer
    collator = ours.data_collator
    with pytest.raises(ConfigError, match="Did you mean `strict`"):
        attach(ours, stric=True)
    assert ours.data_collator is collator
    with pytest.raises(TypeError, match=r"transformers\.Trainer"):
        attach(ours.model)


def test_a_copy_trains_by_itself(trainer):
    stock, ours = trainer(), trainer()
    attach(ours.trainer)
    before, twin = ours.weights, copy.deepcopy(ours.trainer)
    for each in (stock.trainer, twin):
        each.train()
    assert twin.state.log_history[-1]["train_loss"] == pytest.approx(stock.logged("train_loss")[0], rel=1e-5)
    assert ours.weights.equal(before)
