"""Keeps smartpad's trials from changing what a run draws."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def same_random_state(device: torch.device | None = None) -> Iterator[None]:
    """Afterwards Python's, NumPy's and torch's generators are as they were, also on `device`."""
    states = random.getstate(), np.random.get_state()
    devices = [] if device is None or device.type in ("cpu", "mps") else [device]
    try:
        with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
