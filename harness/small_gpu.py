"""A GPU's memory on a CPU. It follows real tensors, knows nothing of smartpad's model, and runs out as CUDA would."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch

from smartpad_plugin import read_only
from smartpad_plugin.trainer.memory.planning import MemoryPlan

from .memory import Peak
from .watch import in_probe


class SmallGpu(Peak):
    def __init__(self, capacity: float = float("inf")) -> None:
        super().__init__()
        self.capacity, self.refusals = capacity, 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, result = (self.most, self.recent), super().__torch_dispatch__(operator, types, args, kwargs)
        if self.held > self.capacity:
            self.refusals, (self.most, self.recent) = self.refusals + 1, before
            del result
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return result


class Planned(NamedTuple):
    step: int
    kept: int
    predicted: float
    real: int


@contextmanager
def noting_plans(gpu: Peak | None = None) -> Iterator[list[Planned]]:
    """Yields what smartpad chose and foresaw for each pass that trains, beside the peak on `gpu`."""
    found, training = [], MemoryPlan.training

    @contextmanager
    def noting(plan: Any, *args: Any) -> Iterator[Any]:
        if gpu:
            gpu.recent = 0
        with training(plan, *args) as usage:
            yield usage
        found.append(Planned(plan._trainer.state.global_step, plan._kept, plan._predicted, gpu.recent if gpu else 0))

    with mock.patch.object(MemoryPlan, "training", noting):
        yield found


def count_layer_calls(trainer: Any) -> list[tuple[int, int]]:
    """Returns a list that training fills with the step and the positions of each run of a text layer."""
    calls: list[tuple[int, int]] = []

    def note(_: Any, args: Any) -> None:
        if not in_probe():
            calls.append((trainer.state.global_step, args[0].shape[:-1].numel()))

    for name, module in trainer.model.named_modules():
        if name.endswith(".input_layernorm"):
            module.register_forward_pre_hook(read_only(note))
    return calls
