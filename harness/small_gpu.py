"""A GPU's memory on a CPU. It follows real tensors, knows nothing of smartpad's model, and runs out as CUDA would."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch

from smartpad_plugin import attach, read_only
from smartpad_plugin.models.saving import offload, tiles
from smartpad_plugin.step.ladder import Ladder, Saves
from smartpad_plugin.step.planner import Planner
from smartpad_plugin.trainer.memory.following import PlannedPass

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
    saves: Saves
    predicted: float
    """Infinite if there was only an estimate."""
    real: int
    positions: int

    @property
    def kept(self) -> int:
        return self.saves.kept


@contextmanager
def noting_plans(gpu: Peak | None = None) -> Iterator[list[Planned]]:
    """Yields what smartpad chose and foresaw for each pass that trains, beside the peak on `gpu`."""
    found, running = [], PlannedPass.running

    @contextmanager
    def noting(planned: Any, usage: Any) -> Iterator[Any]:
        if gpu:
            gpu.recent = 0
        with running(planned, usage) as timeline:
            yield timeline
        if (step := planned._step).training:
            number, real = planned._plan.attachment.trainer.state.global_step, gpu.recent if gpu else 0
            found.append(Planned(number, planned.saves, step.last_bound, real, planned.load.positions))

    with mock.patch.object(PlannedPass, "running", noting):
        yield found


@contextmanager
def forcing(rung_of: Callable[[Ladder], int]) -> Iterator[None]:
    """Has every training pass take this rung. A CPU then offloads too, into a copy in the same RAM."""
    choose = Planner.choose

    def forced(planner: Planner, *args: Any, **kwargs: Any) -> Any:
        return choose(planner, *args, **kwargs)._replace(rung=rung_of(planner.ladder) if planner.training else 0)

    with (
        mock.patch.object(Planner, "choose", forced),
        mock.patch("smartpad_plugin.trainer.memory.model_state.can_offload", lambda _: True),
    ):
        yield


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


def on_a_small_gpu(
    build: Callable[[], Any],
    capacity: float = float("inf"),
    settings: dict[str, Any] | None = None,
    act: Callable[[Any], Any] = lambda trainer: trainer.train(),
) -> Any:
    """`build` gives a record, which is returned with `gpu`, `plans` and `result`. Without `settings` it is stock."""
    gc.collect()
    with SmallGpu(capacity) as gpu, noting_plans(gpu) as plans:
        record = build()
        record.forget_batches()
        if settings is not None:
            attach(record.trainer, **settings)
        record.result = act(record.trainer)
    record.gpu, record.plans = gpu, plans
    return record


@contextmanager
def counting_savings() -> Iterator[Counter[str]]:
    """Yields how many tiles have run, and how many inputs have gone to host RAM."""
    with (
        mock.patch.object(tiles, "checkpoint", partial(_counted, counts := Counter[str](), "tiles", tiles.checkpoint)),
        mock.patch.object(offload, "_to_host", partial(_counted, counts, "offloaded", offload._to_host)),
    ):
        yield counts


def _counted(counts: Counter[str], name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    counts[name] += 1
    return function(*args, **kwargs)
