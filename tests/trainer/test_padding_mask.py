import pytest
import torch

from smartpad_plugin import create_padding_mask, pad_sequences


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("value", [float("nan"), 0.1, -1e4])
def test_a_pad_value_is_found_as_the_tensor_stores_it(value, dtype):
    padded = pad_sequences([torch.ones(3, dtype=dtype), torch.ones(1, dtype=dtype)], value)
    assert create_padding_mask(padded, value).tolist() == [[1, 1, 1], [1, 0, 0]]
