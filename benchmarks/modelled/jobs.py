"""The runs. Each has a process of its own, since one that runs out of memory may leave tensors behind."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from harness import gpu

from ..report import output_to
from .figures import Figures
from .workloads import SETUPS, WORKLOADS, Workload

LOG = Path("outputs", "bench-modelled.log")
# The search for the longest sample starts here, and ends within so many tokens or this share.
FIRST_LENGTH, LENGTH_STEP, LENGTH_SHARE = 8000, 1000, 0.07


def train_apart(workload: Workload, gigabytes: int, stock: bool) -> Figures | None:
    with ProcessPoolExecutor(1, get_context("spawn"), gpu.start) as process:
        return process.submit(_train_here, workload, gigabytes, stock).result()


def _train_here(workload: Workload, gigabytes: int, stock: bool) -> Figures | None:
    with output_to(LOG):
        from .training import train  # It imports torch, which has to come after the simulated GPU has started.

        return train(workload, gigabytes, stock)


def speed(name: str, gigabytes: int, stock: bool) -> Figures | None:
    return train_apart(WORKLOADS[name], gigabytes, stock)


def longest(name: str, gigabytes: int, stock: bool) -> str:
    fits, fails, retried = 0, 0, False
    while not fails or fails - fits > max(LENGTH_STEP, LENGTH_SHARE * fits):
        length = (fits + fails) // 2 // LENGTH_STEP * LENGTH_STEP if fails else 2 * fits or FIRST_LENGTH
        if figures := train_apart(SETUPS[name].one_sample(length), gigabytes, stock):
            fits, retried = length, figures.step_retries > 0
            if fits >= SETUPS[name].longest_sought:
                return f"{fits:,} or more"
        else:
            fails = length
    return f"{fits:,}{' after a retry' * retried}" if fits else f"below {fails:,}"
