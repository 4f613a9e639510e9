import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening

from smartpad_plugin import ConfigError, SmartPadCollator

ODD = SimpleNamespace(pad_token_id=7, pad_token_type_id=3, padding_side="right")
LEFT = SimpleNamespace(**{**vars(ODD), "padding_side": "left"})


def as_lists(batch):
    return {key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()}


def aligned(batch, multiple=4, tokenizer=ODD):
    return SmartPadCollator(tokenizer, multiple, fallback=lambda _: batch, fast=False)([{}])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("multiple", [None, 8, 20])
@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor, lambda row: np.array(row, np.int32)])
def test_text_equals_transformers_collator(tokenizer, samples, side, multiple, kind):
    tokenizer.padding_side = side
    expected = DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=multiple)(samples(5))
    batch = SmartPadCollator(tokenizer, multiple)([{k: kind(v) for k, v in row.items()} for row in samples(5)])
    assert as_lists(batch) == as_lists(expected)
    assert {value.dtype for value in batch.values()} == {torch.int64}


def test_each_field_has_its_own_fill_and_a_real_pad_id_keeps_its_label():
    sample = {"input_ids": [5, 7], "labels": [5, 7], "attention_mask": [1, 2], "token_type_ids": [0, 1]}
    sample["position_ids"] = [0, 1]
    assert as_lists(SmartPadCollator(ODD, 5)([sample])) == {
        "input_ids": [[5, 7, 7, 7, 7]],
        "labels": [[5, 7, -100, -100, -100]],
        "attention_mask": [[1, 2, 0, 0, 0]],
        "token_type_ids": [[0, 1, 3, 3, 3]],
        "position_ids": [[0, 1, 0, 1, 2]],
    }
    assert sample["input_ids"] == [5, 7]


def test_a_missing_mask_comes_from_lengths():
    batch = SmartPadCollator(LEFT, 3)([{"input_ids": [7, 7]}, {"input_ids": []}])
    assert batch["attention_mask"].tolist() == [[0, 1, 1], [0, 0, 0]]


def test_python_work_does_not_grow_with_tokens(samples):
    def lines_run(rows):
        events = []

        def trace(frame, event, arg):
            events.append(event)
            return trace

        collate = SmartPadCollator(ODD, 8)
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            collate(rows)
        finally:
            sys.settrace(previous)
        return len(events)

    assert lines_run(samples(4, 2000, 3000)) == lines_run(samples(4, 5, 9))


def test_it_pickles_and_runs_in_a_worker(tokenizer, samples):
    collate = SmartPadCollator(tokenizer, 16, fallback=DataCollatorForSeq2Seq(tokenizer))
    loader = DataLoader(samples(4), batch_size=4, collate_fn=pickle.loads(pickle.dumps(collate)), num_workers=1)
    assert as_lists(next(iter(loader))) == as_lists(collate(samples(4)))


@pytest.mark.parametrize(
    "sample",
    [
        {"input_ids": [1, 2], "labels": [1]},
        {"input_ids": [1.5, 2]},
        {"input_ids": np.array([1.5])},
        {"input_ids": [[1], [2]]},
        {"input_ids": [1], "weight": 2},
        {"text": "a"},
    ],
)
def test_what_is_not_plain_text_goes_to_the_fallback_or_is_refused(sample):
    assert SmartPadCollator(ODD, fallback=lambda rows: ["theirs", *rows])([sample]) == ["theirs", sample]
    with pytest.raises(ValueError, match="one integer per token"):
        SmartPadCollator(ODD)([sample])


def test_bad_arguments_are_explained():
    with pytest.raises(ConfigError, match="pad_to_multiple_of"):
        SmartPadCollator(ODD, 0)
    with pytest.raises(ConfigError, match="no `pad_token`"):
        SmartPadCollator(SimpleNamespace(pad_token_id=None))([{"input_ids": [1]}])
    with pytest.raises(ValueError, match="empty batch"):
        SmartPadCollator(ODD)([])


def test_options_reach_the_hosts_collator():
    host = SimpleNamespace(temperature=1)
    collate = SmartPadCollator(ODD, fallback=host)
    collate.temperature = 2
    assert host.temperature == collate.temperature == 2


def test_each_set_of_tensors_is_aligned_on_its_own_axis():
    batch = aligned(
        {
            "input_ids": torch.tensor([[1, 2, 3]]),
            "attention_mask": torch.tensor([[1, 1, 1]]),
            "position_ids": torch.arange(3).expand(4, 1, 3),
            "cross_attention_mask": torch.ones(1, 3, 2, 2),
            "image_grid_thw": torch.tensor([[1, 2, 2]]),
            "kl_input_ids": torch.tensor([[1, 2, 3, 4, 5]]),
            "kl_attention_mask": torch.tensor([[1, 1, 1, 1, 1]]),
            "kl_labels": torch.tensor([[1, 2, 3, 4, 5]]),
            "kto_tags": torch.tensor([True]),
        }
    )
    assert batch["input_ids"].tolist() == [[1, 2, 3, 7]]
    assert batch["position_ids"].tolist() == [[[0, 1, 2, 0]]] * 4
    assert batch["cross_attention_mask"].sum((2, 3)).tolist() == [[4, 4, 4, 0]]
    assert batch["image_grid_thw"].tolist() == [[1, 2, 2]]
    assert batch["kl_labels"].tolist() == [[1, 2, 3, 4, 5, -100, -100, -100]]
    assert batch["kl_attention_mask"].sum() == 5
    assert batch["kto_tags"].tolist() == [True]


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize(("tokenizer", "order"), [(ODD, [0, 1, 2]), (LEFT, [2, 0, 1])])
def test_a_square_mask_grows_on_both_axes(additive, tokenizer, order):
    mask = torch.ones(1, 1, 2, 2, dtype=torch.bool).tril()
    mask = torch.where(mask, 0.0, torch.finfo().min) if additive else mask
    padded = aligned({"input_ids": torch.tensor([[1, 2]]), "attention_mask": mask}, 3, tokenizer)["attention_mask"]
    visible = padded[0, 0] == 0 if additive else padded[0, 0]
    assert visible.int().tolist() == torch.tensor([[1, 0, 0], [1, 1, 0], [0, 0, 1]])[order][:, order].tolist()


def test_the_tail_of_a_flattened_row_is_one_more_sequence():
    host = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = as_lists(aligned(host([{"input_ids": [4, 5]}, {"input_ids": [6]}]), 8))
    assert batch["position_ids"] == [[0, 1, 0, 0, 1, 2, 3, 4]]
    assert batch["seq_idx"] == [[0, 0, 1, 2, 2, 2, 2, 2]]
    assert batch["cu_seq_lens_q"] == batch["cu_seq_lens_k"] == [0, 2, 3, 8]
    assert batch["max_length_q"] == 5
    assert "attention_mask" not in batch


def test_varlen_bounds_follow_every_row():
    ids = torch.ones(2, 3, dtype=torch.long)
    bounds = torch.tensor([0, 1, 3, 6], dtype=torch.int32)
    batch = aligned({"input_ids": ids, "position_ids": ids, "cu_seq_lens_q": bounds, "max_length_q": 3})
    assert batch["cu_seq_lens_q"].tolist() == [0, 1, 3, 4, 7, 8]
    assert batch["cu_seq_lens_q"].dtype == torch.int32
