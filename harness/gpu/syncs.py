"""Counts how often the host waits for the simulated GPU."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack

from . import runtime

_counters: list[Counter[str]] = []


def note() -> None:
    for counter in _counters:
        counter[_caller()] += 1


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """Yields the syncs within the block, by the innermost line outside torch."""
    counter, frees = Counter[str](), runtime.state().frees
    _counters.append(counter)
    try:
        yield counter
    finally:
        _counters.pop()
        counter += Counter(cudaFree=runtime.state().frees - frees)


def _caller() -> str:
    for frame, line in walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if not f"{module}.".startswith(("torch.", "harness.gpu.")):
            return f"{module}:{line}"
    return "the backward pass"
