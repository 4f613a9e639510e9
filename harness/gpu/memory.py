"""Gives a run the simulated GPU's memory to itself."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from . import runtime


def release() -> None:
    """Hand back all that earlier runs have left in torch's caches."""
    while gc.collect():  # A failed checkpoint's graph goes in rounds.
        pass
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()


@contextmanager
def with_capacity(capacity: float, without_values: bool = False) -> Iterator[runtime.State]:
    """Starts torch's statistics and the state's peaks anew.

    `without_values`, large floating-point tensors read as zeros and take none of the host's RAM, so an 8B model runs.
    """
    release()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    with runtime.device(capacity=int(capacity), without_values=without_values) as state:
        state.most_used, state.most_pinned = state.used, state.pinned
        yield state
