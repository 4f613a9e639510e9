"""Keeps the samples of a flat row apart in recurrent and convolutional layers, with any kernel or none.

Such a mixer gets each sample's whole path through the row, in right-padded rows, and its output goes back into the
flat row. It is causal, so a token's output depends neither on the padding nor on which path it is taken from. Where
paths share a start, only the convolution and the recurrence see its copies: the projections get each token once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..passes.buckets import Lookup, into_buckets, padded
from ..passes.spans import Spans, pick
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
def along_paths(mixers: Sequence[nn.Module], spans: Spans, multiple: int, in_one_row: bool = False) -> Iterator[None]:
    """For kernels that take boundaries, the paths are laid end to end `in_one_row`."""
    paths = _Paths(spans, multiple, in_one_row)
    with ExitStack() as stack:
        for mixer in mixers:
            stack.enter_context(wrap_method(mixer, "forward", partial(paths.mix, mixer)))
        yield


def arrange_rows(lengths: Sequence[int], device: torch.device, multiple: int) -> tuple[Groups, list[tuple[int, int]]]:
    """The sequences of each call, and its rows and width. Rows are a power of two: fla compiles for each number."""
    cost = _CALL_COST_ON_CPU if device.type == "cpu" else _CALL_COST
    widths = np.array([[round_up(length, multiple)] for length in lengths])
    rows_for = np.array([1 << fewer.bit_length() for fewer in range(len(lengths))])
    while len(groups := into_buckets(widths, cost, rows_for)) > MOST_CALLS:
        cost *= 2
    return groups, [(int(rows_for[len(group) - 1]), int(widths[group].max())) for group in groups]


class _Call(NamedTuple):
    """One call of a mixer. It *owns* the tokens that no earlier call, and no earlier position of its own, holds."""

    shape: tuple[int, int]
    tokens: Lookup
    """For each of its positions, the place in the flat row."""
    owned: Lookup
    """The positions of its own tokens, filled up to the multiple."""
    results: Lookup
    """For each of its positions, the place among the own tokens of all calls so far."""


class _Paths:
    def __init__(self, spans: Spans, multiple: int, in_one_row: bool) -> None:
        self._length, self._forks, self._calls = spans.total, spans.forks, list[_Call]()
        if in_one_row:
            tables = [np.concatenate(spans.paths)[None]]
        else:
            groups, shapes = arrange_rows(list(map(len, spans.paths)), spans.device, multiple)
            sized = zip(groups, shapes, strict=True)
            tables = [
                padded([spans.paths[at] for at in np.resize(group, rows)], width) for group, (rows, width) in sized
            ]
        places, taken = np.full(spans.total, -1), 0
        for table in tables:
            tokens, firsts = np.unique(table, return_index=True)
            tokens, firsts = tokens[is_new := places[tokens] < 0], firsts[is_new]
            places[tokens] = taken + np.arange(len(tokens))
            owned = np.resize(firsts, round_up(len(firsts), multiple))
            taken += len(owned)
            self._calls.append(_Call(table.shape, Lookup(table.ravel()), Lookup(owned), Lookup(places[table.ravel()])))
        self._back = Lookup(places)

    def mix(self, mixer: nn.Module, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """The mask, the cache and any boundaries describe the flat row, so the mixer gets none of them."""
        states = args[0] if args else kwargs["hidden_states"]
        if states.shape[:2] != (1, self._length):  # Another call of the model.
            return forward(*args, **kwargs)
        flat, outputs = states.squeeze(0), []
        projections = [_Projection(module) for module in _linear_layers(mixer)] if self._forks else []
        for call in self._calls:
            rows = (pick(flat, call.tokens.on(flat.device)) if self._forks else call.tokens(flat)).view(*call.shape, -1)
            with ExitStack() as stack:
                own_tokens = _OwnTokens(call)
                for projection in projections:
                    stack.enter_context(projection.on(own_tokens))
                outputs.append(call.owned(forward(rows).flatten(0, 1)))
        return self._back(torch.cat(outputs))[None]


class _OwnTokens:
    """Takes a call's own tokens from a tensor. Projections that read the same one then keep one copy between them."""

    def __init__(self, call: _Call) -> None:
        self.call = call
        self._last: tuple[Tensor, Tensor] | None = None

    def of(self, states: Tensor) -> Tensor:
        if self._last is None or self._last[0] is not states:
            self._last = states, self.call.owned(states.flatten(0, 1))[None]
        return self._last[1]


class _Projection:
    """Has a linear layer compute only each call's own tokens, and takes the others' results from earlier calls."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._results: defaultdict[int, list[Tensor]] = defaultdict(list)
        """For each of its uses within one call of the mixer."""

    @contextmanager
    def on(self, own_tokens: _OwnTokens) -> Iterator[None]:
        call, uses, has_rows = own_tokens.call, count(), False

        def narrow(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            nonlocal has_rows
            has_rows = bool(args) and args[0].ndim == 3 and args[0].shape[:2] == call.shape
            return (own_tokens.of(args[0]), *args[1:]) if has_rows else None

        def widen(_: nn.Module, __: Any, output: Tensor) -> Tensor | None:
            if not has_rows:
                return None
            results = self._results[next(uses)]
            results.append(output[0])
            lines = results[0] if len(results) == 1 else torch.cat(results)
            return pick(lines, call.results.on(lines.device)).view(*call.shape, -1)

        with self._module.register_forward_pre_hook(narrow, prepend=True), self._module.register_forward_hook(widen):
            yield


def _linear_layers(module: nn.Module) -> Iterator[nn.Module]:
    """With their adapters."""
    for child in module.children():
        base = child
        while hasattr(base, "base_layer"):
            base = base.get_submodule("base_layer")
        if isinstance(base, nn.Linear):
            yield child
        elif base is child:
            yield from _linear_layers(child)
