"""Keeps the samples of a flat row apart in recurrent and convolutional layers, with any kernel or none.

Such a mixer gets the samples as right-padded rows, and its output goes back into the flat row. It is causal, so the
padding changes nothing before it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import nn

from ..passes.buckets import Lookup, into_buckets, padded
from ..passes.spans import Spans
from ..patching import wrap_method
from ..planning.rounding import round_up
from ..step.partition import Groups

MOST_CALLS = 4
# How many positions of padding one call of a mixer is worth. An accelerator computes many while a call is launched.
_CALL_COST_ON_CPU, _CALL_COST = 128, 1024


def find_mixers(model: nn.Module, names: Sequence[str]) -> list[nn.Module]:
    """The modules whose class has a name that ends in one of `names`."""
    return [module for module in model.modules() if type(module).__name__.endswith(tuple(names))]


@contextmanager
def in_rows(mixers: Sequence[nn.Module], spans: Spans, multiple: int) -> Iterator[None]:
    with ExitStack() as stack:
        for mixer, rows in product(mixers, [_Rows(spans, multiple)] if mixers else []):
            stack.enter_context(wrap_method(mixer, "forward", rows.mix))
        yield


def arrange_rows(lengths: Sequence[int], device: torch.device, multiple: int) -> tuple[Groups, list[tuple[int, int]]]:
    """The sequences of each call, and its rows and width. Rows are a power of two: fla compiles for each number."""
    cost = _CALL_COST_ON_CPU if device.type == "cpu" else _CALL_COST
    widths = np.array([[round_up(length, multiple)] for length in lengths])
    rows_for = np.array([1 << fewer.bit_length() for fewer in range(len(lengths))])
    while len(groups := into_buckets(widths, cost, rows_for)) > MOST_CALLS:
        cost *= 2
    return groups, [(int(rows_for[len(group) - 1]), int(widths[group].max())) for group in groups]


class _Rows:
    def __init__(self, spans: Spans, multiple: int) -> None:
        groups, self._shapes = arrange_rows(spans.lengths, spans.device, multiple)
        self._length = spans.total
        sequences = np.split(np.arange(spans.total), np.cumsum(spans.lengths)[:-1])
        tables = (
            padded([sequences[sequence] for sequence in np.resize(group, rows)], width)
            for group, (rows, width) in zip(groups, self._shapes, strict=True)
        )
        source = np.concatenate([table.ravel() for table in tables])
        self._into_rows, self._back = Lookup(source), Lookup(np.unique(source, return_index=True)[1])

    def mix(self, forward: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        """The mask, the cache and any boundaries describe the flat row, so the mixer gets none of them."""
        states = args[0] if args else kwargs["hidden_states"]
        if states.shape[:2] != (1, self._length):  # Another call of the model.
            return forward(*args, **kwargs)
        flat = states.squeeze(0)
        parts = self._into_rows(flat).split([rows * width for rows, width in self._shapes])
        outputs = [forward(part.reshape(*shape, -1)) for part, shape in zip(parts, self._shapes, strict=True)]
        return self._back(torch.cat([output.flatten(0, 1) for output in outputs]))[None]
