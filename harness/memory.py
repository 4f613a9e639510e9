"""Follows memory without a card. It sees every tensor, and neither fragmentation nor a kernel's own workspace."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Peak(TorchDispatchMode):
    """Follows every tensor that is made in the block. torch's profiler misses what gloo frees in its own threads."""

    def __init__(self) -> None:
        super().__init__()
        self.most, self._held = 0, {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = {id(storage) for storage in _storages((args, kwargs))}
        result = operator(*args, **kwargs or {})
        for storage in _storages(result):
            if id(storage) not in given and id(storage) not in self._held:
                self._held[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._held.pop, id(storage))
        self.most = max(self.most, sum(list(self._held.values())))
        return result


def _storages(tree: Any) -> list[Any]:
    return [each.untyped_storage() for each in tree_leaves(tree) if torch.is_tensor(each)]
