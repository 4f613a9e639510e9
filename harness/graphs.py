"""Counts what torch.compile does."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._dynamo.utils import counters


@contextmanager
def counting_graphs(static: bool = False) -> Iterator[dict[str, int]]:
    """Yields a dict that then has the `graphs` and the `breaks`. With `static`, every new shape compiles again."""
    torch.compiler.reset()
    counters.clear()
    found: dict[str, int] = {}
    with torch._dynamo.config.patch(automatic_dynamic_shapes=not static):
        yield found
    found |= {"graphs": counters["stats"]["unique_graphs"], "breaks": sum(counters["graph_break"].values())}
