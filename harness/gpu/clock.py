"""A model of an H100's time. Its figures are modelled, and none is a measurement.

The host takes a fixed time to launch an operator, and runs ahead of the GPU until it waits for it. The GPU takes the
longer of an operator's arithmetic and its memory traffic. Copies from and to the host take turns with the kernels of
their own stream, and overlap with those of others.
"""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import psutil
import torch
from torch import Tensor

from smartpad_plugin.patching import patch_attr

from . import costs, operators, runtime
from .values import Arguments

LAUNCH_SECONDS = 11e-6
PRODUCT_FLOPS = {1: 1300e12, 2: 650e12, 4: 650e12 / 12, 8: 650e12 / 12}
"""For each second, by the bytes of a factor's type."""
ATTENTION_FLOPS = {2: 330e12, 4: 330e12 / 12}
MEMORY_RATE, PINNED_RATE, PAGEABLE_RATE = 2.7e12, 25e9, 12e9
"""In bytes for each second."""


@dataclass
class Clock:
    operators: int = 0
    moved_bytes: int = 0
    flops: float = 0
    """Of products, convolutions and attention."""
    product_seconds: float = 0
    kernel_seconds: Counter[str] = field(default_factory=Counter)
    """By operator, for a profile."""

    def now(self) -> float:
        """When all that has been launched is done."""
        return max(runtime.state().host_time, runtime.load().sim_device_time())

    def charge(self, name: str, given: Arguments, inputs: list[Tensor], results: list[Tensor]) -> None:
        moved = costs.moved_bytes(name, given, inputs, results)
        seconds = moved / MEMORY_RATE
        if product := costs.product_flops(name, given, results):
            arithmetic = product[0] / PRODUCT_FLOPS[product[1].itemsize]
            self.flops += product[0]
            self.product_seconds += arithmetic
            seconds = max(seconds, arithmetic)
        elif "_attention_" in name:
            self.flops += (flops := costs.attention_flops(name, given))
            seconds = max(seconds, flops / ATTENTION_FLOPS[given["query"].itemsize])
        self.operators += 1
        self.moved_bytes += moved
        self.kernel_seconds[name] += seconds
        runtime.state().host_time += LAUNCH_SECONDS
        if moved:
            runtime.load().sim_run_kernel(torch._C._cuda_getCurrentRawStream(0), seconds)


@contextmanager
def modelling() -> Iterator[Clock]:
    """Within the block, the program reads the modelled time from `perf_counter`, and the modelled RAM from psutil."""
    clock, state, real = Clock(), runtime.state(), psutil.virtual_memory()

    def virtual_memory() -> Any:
        free = state.host_ram - state.pinned
        return real._replace(total=state.host_ram, available=free, free=free, used=state.pinned)

    state.host_time = clock.now()
    with (
        patch_attr(state, pinned_rate=PINNED_RATE, pageable_rate=PAGEABLE_RATE),
        patch_attr(operators, observers=[*operators.observers, clock.charge]),
        mock.patch.object(time, "perf_counter", lambda: state.host_time),
        mock.patch.object(psutil, "virtual_memory", virtual_memory),
    ):
        try:
            yield clock
        finally:
            state.host_time = clock.now()
