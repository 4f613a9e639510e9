"""Samples that arrive with padding. `test_packing.py` has them in packs."""

import pytest
from transformers import DataCollatorForLanguageModeling, default_data_collator

from harness.compare import assert_same_training
from smartpad_plugin import ConfigError, attach

EOS = 2


@pytest.mark.parametrize(
    ("row", "labels"),
    [
        ({"input_ids": [5, 6, EOS, EOS, EOS]}, [5, 6, EOS, -100, -100]),
        ({"input_ids": [EOS, EOS, 5, 6, EOS]}, [-100, -100, 5, 6, EOS]),
        ({"input_ids": [5, EOS, 6, EOS, EOS]}, [5, EOS, 6, EOS, -100]),
        ({"input_ids": [5, 6, 7, EOS, EOS], "attention_mask": [1, 1, 1, 0, 0]}, [5, 6, 7, -100, -100]),
    ],
)
def test_padding_with_eos_gets_no_labels(trainer, tokenizer, row, labels):
    tokenizer.pad_token = tokenizer.eos_token
    ours = trainer(data=[row] * 4, options={"data_collator": DataCollatorForLanguageModeling(tokenizer, mlm=False)})
    attach(ours.trainer)
    aligned = [*labels, *[-100] * 11] if "attention_mask" in row else labels  # Alignment would add a mask.
    assert next(iter(ours.trainer.get_train_dataloader()))["labels"].tolist() == [aligned] * 4


def padded(rows, pad_id):
    fills = {"input_ids": pad_id, "attention_mask": 0, "labels": -100}
    return [{name: [*values, *[fills[name]] * 70][:70] for name, values in row.items()} for row in rows]


def test_padding_that_a_mask_marks_is_not_computed(both, samples):
    stock, ours, _ = both(data=padded(samples(), 9), options={"data_collator": default_data_collator})
    assert ours.padding < 0.1 < stock.padding
    assert_same_training(ours, stock)


@pytest.mark.parametrize("batching", ["auto", "host"])
def test_a_pad_id_beyond_the_embedding_is_named(trainer, samples, batching):
    stock, ours = (trainer(data=padded(samples(), 384)).trainer for _ in range(2))
    with pytest.raises(IndexError):
        stock.train()
    attach(ours, batching=batching)
    with pytest.raises(ConfigError, match=r"the id 384, but the model embeds only 384.*tokenise it again"):
        ours.train()
