"""Follows memory without a GPU. It sees every tensor, and neither fragmentation nor a kernel's own workspace."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Peak(TorchDispatchMode):
    """Follows every tensor that is made in the block. torch's profiler misses what gloo frees in its own threads."""

    def __init__(self) -> None:
        super().__init__()
        self.most = self.recent = self.held = 0
        """`recent` is a second peak, which a test may reset."""
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = {id(storage) for storage in _storages((args, kwargs))}
        result = operator(*args, **kwargs or {})
        for storage in _storages(result):
            if id(storage) not in given and id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                self.held += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.most, self.recent = max(self.most, self.held), max(self.recent, self.held)
        return result

    def _free(self, key: int) -> None:
        self.held -= self._sizes.pop(key)


def _storages(tree: Any) -> list[Any]:
    return [each.untyped_storage() for each in tree_leaves(tree) if torch.is_tensor(each) and not each.is_meta]
