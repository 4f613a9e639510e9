"""Finds the foreign hooks on a model, and tells those that act on it from those that only look."""

import dis
import inspect
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice, pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..origins import is_foreign
from .parts import output_layer, unwrap_model, wrappers_of

Place = Literal["layers", "logits", "backward", "weight"]


class Hook(NamedTuple):
    table: dict[int, Any]
    key: int
    place: Place
    code: Any
    """The same for a hook that a callback makes anew in each step."""


class Hooks:
    """torch has no public list of hooks, so its private tables are read here."""

    def __init__(self) -> None:
        self.found: list[Hook] = []
        self.acting: set[Any] = set()
        """The code of those that have been seen to act."""
        self.tried: set[Any] = set()

    def scan(self, models: list[Any]) -> None:
        every = ((table, key, place) for table, place in _tables(models) for key in table or ())
        self.found = [Hook(own, key, at, _code_of(own[key])) for own, key, at in every if _is_the_users(own[key])]
        self.acting |= {hook.code for hook in self.found if hook.place != "weight" and _may_return(hook)}

    def name_of(self, *places: Place, acting: bool = False) -> str | None:
        """Return the name of a hook that is in one of these places, or that acts."""
        chosen = (hook for hook in self.found if hook.place in places or (acting and hook.code in self.acting))
        return next((getattr(hook.code, "co_name", str(hook.code)) for hook in chosen), None)

    @property
    def forward(self) -> list[Hook]:
        return [hook for hook in self.found if hook.place in ("layers", "logits") and hook.key in hook.table]

    @contextmanager
    def watching(self, trying: bool = False) -> Iterator[None]:
        """Add to `acting` the forward hooks that act within the block. Those that it is `trying` only get copies."""
        watched = [(hook, hook.table[hook.key]) for hook in self.forward]
        for hook, function in watched:
            hook.table[hook.key] = partial(self._try if trying else self._watch, hook.code, function)
        try:
            yield
        finally:
            for hook, function in watched:
                hook.table.update({hook.key: function} if hook.key in hook.table else {})

    def _watch(self, code: Any, function: Any, module: Any, *given: Any) -> Any:
        before: Any = _marks(_held := tree_leaves(given))  # Held, so that no new object can take an old one's id.
        try:
            result = function(module, *given)
        except (IndexError, ValueError):  # It expects the host's rows.
            before = result = None
        if result is not None or _marks(tree_leaves(given)) != before:
            self.acting.add(code)
        return result

    def _try(self, code: Any, function: Any, module: Any, *given: Any) -> None:
        """A hook that keeps a tensor with its gradient, or one made from it, also keeps `token` alive."""
        copies, token = tree_map_only(torch.Tensor, torch.clone, given), set[Any]()
        for node in [each.grad_fn for each in _tensors(copies) if each.grad_fn]:
            node.metadata["smartpad"] = token
        self._watch(code, function, module, *copies)
        changed, kept = not all(map(torch.equal, _tensors(copies), _tensors(given))), weakref.ref(token)
        copies = token = node = None  # type: ignore[assignment]
        if changed or kept() is not None:
            self.acting.add(code)


def inner_hooks(backbone: Any) -> dict[int, Any]:
    """The forward hooks below it, by their key."""
    tables = (table for each in backbone.modules() for table in (each._forward_pre_hooks, each._forward_hooks))
    return {key: hook for table in islice(tables, 2, None) for key, hook in table.items()}


def _tables(models: list[Any]) -> Iterator[tuple[Any, Place]]:
    owners = [(torch.nn.modules.module, "_global", False)]
    for model in models:
        own = unwrap_model(model)
        ends = (*wrappers_of(model), own, own.get_output_embeddings(), output_layer(model)) if own else ()
        owners += [(module, "", module in ends) for module in model.modules()]
        for weight in model.parameters():
            yield from ((table, "weight") for table in (weight._backward_hooks, weight._post_accumulate_grad_hooks))
    for owner, prefix, is_end in owners:
        yield getattr(owner, f"{prefix}_forward_pre_hooks"), "layers"
        yield getattr(owner, f"{prefix}_forward_hooks"), "logits" if is_end else "layers"
        yield from ((getattr(owner, f"{prefix}_backward{kind}_hooks"), "backward") for kind in ("", "_pre"))


def _is_the_users(hook: Any) -> bool:
    """Also NEFTune's, and an operation of torch's that the user has made a hook of, such as a partial `clamp`."""
    operation = not inspect.iscode(code := _code_of(hook)) or code.co_filename.endswith("functional.py")
    return operation or is_foreign(hook) or "neftune" in code.co_name


def _code_of(hook: Any) -> Any:
    if isinstance(hook, partial):
        return _code_of(hook.func)
    return getattr(inspect.unwrap(hook if inspect.isroutine(hook) else hook.__call__), "__code__", type(hook))


def _may_return(hook: Hook) -> bool:
    """Whether it has a `return` with a value. A lambda always has one, so a forward hook's is found by trying it."""
    if not inspect.iscode(hook.code) or (hook.code.co_name == "<lambda>" and hook.place != "backward"):
        return False
    pairs = pairwise(dis.get_instructions(hook.code))
    returned = (last if last.opname == "RETURN_CONST" else value for value, last in pairs if "RETURN_" in last.opname)
    return any("CONST" not in value.opname or value.argval is not None for value in returned)


def _tensors(values: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(values) if torch.is_tensor(each)]


def _marks(leaves: list[Any]) -> list[Any]:
    return [(id(x), x._version, len(x._backward_hooks or ())) if torch.is_tensor(x) else id(x) for x in leaves]
