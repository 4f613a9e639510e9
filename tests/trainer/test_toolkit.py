import pytest
import torch

from smartpad_plugin import SmartPadCollator, create_padding_mask, create_position_ids, pack, pad_sequences


@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16])
def test_tensors_give_tensors_of_their_type(dtype):
    padded = pad_sequences([torch.tensor([1, 2], dtype=dtype), torch.tensor([3], dtype=dtype)], -1)
    assert (padded.dtype, padded.tolist()) == (dtype, [[1, 2], [3, -1]])
    assert create_position_ids(create_padding_mask(padded, -1)).equal(torch.tensor([[0, 1], [0, 0]]))
    assert list(pack(torch.tensor([2, 1]), 3)) == [[0, 1]]


def test_the_collator_names_labels_that_do_not_match(tokenizer):
    with pytest.raises(ValueError, match="one integer per token"):
        SmartPadCollator(tokenizer)([{"input_ids": [1, 2], "labels": [1]}])
