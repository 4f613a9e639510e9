"""Devices other than CUDA, none of which is at hand. Each test says what stands in for one."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import DataCollatorWithFlattening

from harness.compare import assert_same_training
from harness.models import build_model
from smartpad_plugin.device.memory import DeviceMemory, is_out_of_memory


class LateCopies(TorchFunctionMode):
    """As on MPS, an asynchronous copy reads its source only when that may have been freed."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return torch.zeros_like(result) if (kwargs or {}).get("non_blocking") else result


@pytest.mark.parametrize("kind", ["rows", "packs", "calls"])
def test_no_table_is_copied_asynchronously_off_cuda(both, prompted, kind):
    options = {"data_collator": DataCollatorWithFlattening()} if kind == "packs" else {}
    shape = {"model_type": "mixtral", "output_router_logits": True} if kind == "calls" else {}
    with LateCopies():
        stock, ours, _ = both(lambda: build_model(**shape), data=prompted(), options=options, max_steps=1)
        assert not torch.ones(1).to("cpu", non_blocking=True)
    assert ours.logged("shared_token_share")[0] > 0.15
    assert_same_training(ours, stock)


@pytest.mark.parametrize("kind", ["cpu", "mps", "xla"])
def test_a_device_that_cannot_tell_its_free_memory_is_not_read(kind):
    assert DeviceMemory.of(torch.device(kind)) is None


def test_nor_is_one_that_refuses_the_call(monkeypatch):
    def refuse(_):
        raise RuntimeError("The device doesn't support querying the available free memory.")

    monkeypatch.setattr(torch.xpu, "mem_get_info", refuse)
    assert DeviceMemory.of(torch.device("xpu", 0)) is None


def test_an_xpu_is_read_through_torchs_own_module(monkeypatch):
    """Only the two calls that need its driver are stood in for."""
    monkeypatch.setattr(torch.xpu, "mem_get_info", lambda _: (600, 1000))
    monkeypatch.setattr(torch.xpu, "get_per_process_memory_fraction", lambda _: 0.5)
    memory = DeviceMemory.of(torch.device("xpu", 0))
    assert (memory.capacity(), memory.held(), memory.peak(), memory.can_trace()) == (500, 0, 0, False)


def test_an_error_that_is_its_own_cause_is_no_lack_of_memory():
    error = ValueError("something else")
    error.__cause__ = error
    assert not is_out_of_memory(error)
