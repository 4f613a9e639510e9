"""Tables between the CPU and the GPU."""

import numpy as np
import pytest
import torch

from harness.gpu import syncs
from smartpad_plugin.device.copies import to_cpu, to_device
from smartpad_plugin.samples.fetch import fetch

GPU = torch.device("cuda", 0)


def tensors(device):
    rows = torch.arange(12, device=device).view(3, 4)
    odd = [rows[:1, 0], rows[0, 0].expand(1), rows[:0], rows.T, rows[1, 1], rows[0, 1].expand(2, 3)]
    return [rows > 5, *odd, rows.bfloat16(), rows[2].int(), torch.from_numpy(np.zeros(0)).to(device)]


def test_tensors_of_any_type_and_stride_arrive_as_they_are():
    torch.testing.assert_close(to_cpu(tensors(GPU)), tensors("cpu"), rtol=0, atol=0)
    torch.testing.assert_close([to_device(each, GPU) for each in tensors("cpu")], tensors(GPU), rtol=0, atol=0)


@pytest.mark.simulated
def test_they_come_with_one_wait_and_go_with_none():
    given = tensors(GPU)
    with syncs.counting() as coming:
        to_cpu(given)
    with syncs.counting() as going:
        to_device(np.arange(99_999), GPU)
    assert (coming.total(), going.total()) == (1, 0)


def test_all_that_a_models_positions_are_made_from_is_fetched():
    """Qwen2.5-VL multiplies a video's grid by its seconds."""
    batch = {"input_ids": torch.ones(2, 5).long(), "video_grid_thw": torch.ones(1, 3).long()}
    batch |= {"second_per_grid_ts": torch.ones(1), "pixel_values_videos": torch.ones(4, 9)}
    (fetched,), _ = fetch([{name: each.to(GPU) for name, each in batch.items()}])
    assert [name for name, each in fetched.items() if each.is_cuda] == ["pixel_values_videos"]
