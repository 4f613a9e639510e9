"""Keeps the samples of a flat row apart in recurrent and convolutional layers, with any kernel or none.

Such a mixer gets the samples as right-padded rows, and its output goes back into the flat row. It is causal, so the
padding changes nothing before it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from ..arrays import Ints
from ..planning.rounding import round_up
from ..seams import routed
from ..step.partition import as_drawn, cut_into_rows
from ..step.spans import pick

MOST_CALLS = 4
# How many positions of padding one call of a mixer is worth.
_CALL_COST = 128


def find_mixers(model: Any, names: Sequence[str]) -> list[Any]:
    """The modules whose class has a name that ends in one of `names`."""
    return [module for module in model.modules() if type(module).__name__.endswith(tuple(names))]


def bucket(lengths: Sequence[int], multiple: int) -> list[tuple[list[int], int]]:
    """The sequences that go through a mixer together, and the width of their rows.

    >>> bucket([10, 900, 20, 880], 8)
    [([1, 3], 904), ([2, 0], 24)]
    """
    order, count = np.argsort(lengths, kind="stable")[::-1], len(lengths)
    widths, costs = [round_up(lengths[each], multiple) for each in order], np.full(count, _CALL_COST)
    while len(sizes := cut_into_rows(widths, count * widths[0], costs, np.full(count, count))) > MOST_CALLS:
        costs *= 2
    return [(order[group].tolist(), widths[group[0]]) for group in as_drawn(sizes)]


@contextmanager
def in_rows(mixers: Sequence[Any], lengths: Sequence[int], multiple: int) -> Iterator[None]:
    rows = _Rows(np.array(lengths), bucket(lengths, multiple))
    with ExitStack() as stack:
        for mixer in mixers:
            stack.enter_context(routed(mixer, "forward", rows.mix))
        yield


class _Rows:
    def __init__(self, lengths: Ints, buckets: list[tuple[list[int], int]]) -> None:
        starts, self._shapes = lengths.cumsum() - lengths, [(len(group), width) for group, width in buckets]
        # Padding repeats a sample's last token, because some layers' gradients are NaN at a state of zeros.
        within = [np.minimum(np.arange(width), lengths[group, None] - 1) for group, width in buckets]
        parts = [(starts[group, None] + own).ravel() for (group, _), own in zip(buckets, within, strict=True)]
        source = np.concatenate(parts)
        self._tables = source, np.unique(source, return_index=True)[1]
        self._placed: dict[torch.device, list[torch.Tensor]] = {}

    def mix(self, forward: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        """The mask, the cache and any boundaries describe the flat row, so the mixer gets none of them."""
        flat = (args[0] if args else kwargs["hidden_states"]).squeeze(0)
        if flat.device not in self._placed:
            self._placed[flat.device] = [torch.from_numpy(each).to(flat.device) for each in self._tables]
        source, places = self._placed[flat.device]
        parts = pick(flat, source).split([rows * width for rows, width in self._shapes])
        outputs = [forward(part.view(*shape, -1)) for part, shape in zip(parts, self._shapes, strict=True)]
        return pick(torch.cat([each.flatten(0, 1) for each in outputs]), places)[None]
