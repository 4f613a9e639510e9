"""Counts the operators of a run and the bytes that they move, without doing their arithmetic.

Each operator is at least one launch on a card. It is taken to read its inputs and write its outputs once.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
_FREE = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten._unsafe_view}
# Of their first argument, these touch only the lines that they name.
_INDEXING = {aten.embedding, aten.index, aten.index_select, aten.gather, aten.nll_loss_forward}
_SCATTERING = {aten.scatter_add_, aten.index_add_, aten.index_put_}
# These take only a shape from their first argument, or write over it.
_FILLING = {aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.fill_, aten.zero_}
_FILLING |= {aten.copy_}


class Traffic(TorchDispatchMode):
    """Floating-point results get shapes and no values, so their memory is never touched. Ids are real."""

    def __init__(self) -> None:
        super().__init__()
        self.operators = self.bytes = 0
        self._known: dict[str, Any] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.is_view or operator.overloadpacket in _FREE:
            return operator(*args, **kwargs)
        result = self._run(operator, args, kwargs)
        read, written = _tensors((args, {**kwargs, "out": None})), _tensors(result)
        if operator.overloadpacket in _INDEXING:
            read = [*read[1:], *written]
        elif operator.overloadpacket in _SCATTERING:
            read, written = [*read[1:], read[-1]], read[-1:]
        elif operator.overloadpacket in _FILLING or kwargs.get("beta") == 0:
            read = read[1:]
        elif operator.overloadpacket is aten.nll_loss_backward:
            read = read[2:]
        self.operators += 1
        self.bytes += sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in (*read, *written))
        return result

    def _run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if not any(each.is_floating_point() and each.numel() > 1 << 12 for each in _tensors((args, kwargs))):
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            return kwargs.get("out", args[0])
        key = repr((operator, tree_map(_outline, (args, kwargs))))
        if key not in self._known:
            on_meta, options = tree_map(lambda each: _like(each, "meta"), (args, kwargs))
            self._known[key] = operator(*on_meta, **options | {"device": "meta"} if "device" in options else options)
        return tree_map(lambda each: _like(each, "cpu"), self._known[key])


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(tree) if torch.is_tensor(each)]


def _outline(value: Any) -> Any:
    return repr((value.shape, value.stride(), value.dtype)) if torch.is_tensor(value) else value


def _like(value: Any, device: str) -> Any:
    if not torch.is_tensor(value):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
