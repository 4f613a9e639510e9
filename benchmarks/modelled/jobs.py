"""The runs. Each has a process of its own, since one that runs out of memory may leave tensors behind."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from harness import gpu

from ..report import output_to
from .figures import Figures
from .planned import plan_for
from .workloads import SETUPS, WORKLOADS, Workload

LOG = Path("outputs", "bench-modelled.log")
# The search for the longest sample starts at what `plan` says, and ends within this share.
LENGTH_SHARE = 0.12
# `plan` may say up to this share less.
MOST_SHORT = 0.2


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
    """What `plan` says, and then the longest that trains."""
    setup, labelled = SETUPS[name], 0.25 if SETUPS[name].batches == "pairs" else 0.99
    planned = plan_for(setup.one_sample(4000, labelled), gigabytes)["stock_longest" if stock else "longest"]
    fits, fails, retried, length = 0, 0, False, int(min(max(planned, 256), setup.longest_sought))
    while length >= 256 and (not fails or fails - fits > LENGTH_SHARE * fails):
        if figures := train_apart(setup.one_sample(length, labelled), gigabytes, stock):
            fits, retried = length, figures.step_retries > 0
            if fits >= setup.longest_sought:
                return f"{planned:,} → {fits:,} or more"
        else:
            fails = length
        length = int(float(f"{(fits + fails) / 2 if fails else fits / (1 - MOST_SHORT):.3g}"))
    return f"{planned:,} → {fits:,}{' after a retry' * retried}"
