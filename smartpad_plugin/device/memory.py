"""Reads an accelerator's memory without resetting a statistic, and tells running out of it from other errors."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from ..private.of_torch import (
    allocator_history,
    keeps_allocator_history,
    start_allocator_history,
    stop_allocator_history,
)

_CALLS = ("mem_get_info", "memory_allocated", "memory_reserved", "max_memory_allocated", "empty_cache", "synchronize")
# Drivers, Triton, MPS and libraries such as cuBLAS raise plain RuntimeErrors, each in its own words.
_OUT_OF_MEMORY = re.compile(r"out[ _]of[ _](device[ _])?memory|ALLOC(ATION)?_FAILED", re.IGNORECASE)
_MOST_COLLECTIONS = 8
_SIGNS = {"alloc": 1, "free_requested": -1}


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also where another library has raised an error of its own from it."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__
    return any(map(_says_out_of_memory, chain))


def _says_out_of_memory(error: BaseException) -> bool:
    known = isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)
    return bool(known or (isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))))


def free_failed_pass() -> None:
    """A checkpoint's graph refers to itself, through nodes that the collector cannot see into. So it goes in rounds."""
    for _ in range(_MOST_COLLECTIONS):
        if not gc.collect():
            break
    clear_device_cache()


@dataclass(frozen=True)
class DeviceMemory:
    """Of a device with a caching allocator, such as CUDA, ROCm, XPU or an Ascend NPU. All sizes are in bytes."""

    device: torch.device
    _module: Any

    @classmethod
    def of(cls, device: torch.device) -> "DeviceMemory | None":
        """None for a device that cannot tell what it has free, such as a CPU or MPS."""
        try:
            module = torch.get_device_module(device)
            if not all(hasattr(module, call) for call in _CALLS):
                return None
            module.mem_get_info(device)
        except RuntimeError:  # XLA has no module, and some of Intel's GPUs refuse that call.
            return None
        return cls(torch.device(device.type, module.current_device() if device.index is None else device.index), module)

    @property
    def name(self) -> str:
        return str(self._module.get_device_name(self.device))

    def capacity(self) -> int:
        """What this process's tensors could take. Other processes and libraries have their part already."""
        free, total = self._module.mem_get_info(self.device)
        share = getattr(self._module, "get_per_process_memory_fraction", lambda _: 1)(self.device)
        return int(min(free + self._module.memory_reserved(self.device), total * share))

    def held(self) -> int:
        return int(self._module.memory_allocated(self.device))

    def peak(self) -> int:
        """Since the host last reset it."""
        return int(self._module.max_memory_allocated(self.device))

    def reserved(self) -> int:
        """By the allocator: what tensors take, and the gaps and free blocks between them."""
        return int(self._module.memory_reserved(self.device))

    @property
    def capability(self) -> tuple[int, int] | None:
        return torch.cuda.get_device_capability(self.device) if self.device.type == "cuda" else None

    def release(self) -> None:
        self._module.empty_cache()

    def can_trace(self) -> bool:
        """CUDA's and ROCm's own allocator keeps one history, which a profiler may be using."""
        is_native = self.device.type == "cuda" and self._module.get_allocator_backend() == "native"
        return is_native and not keeps_allocator_history()

    def changes_so_far(self) -> int:
        """How many blocks have been allocated or freed."""
        counts = self._module.memory_stats_as_nested_dict(self.device)["allocation"]["all"]
        return int(counts["allocated"] + counts["freed"])

    @contextmanager
    def tracing(self) -> Iterator[list[int]]:
        """Yields a list that then holds the size of each of those changes within the block, negative if it frees."""
        changes: list[int] = []
        start_allocator_history()
        try:
            yield changes
            events = allocator_history(self.device)
            changes += [_SIGNS[event["action"]] * event["size"] for event in events if event["action"] in _SIGNS]
        finally:
            stop_allocator_history()
