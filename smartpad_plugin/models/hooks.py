"""Finds the hooks on a model that smartpad does not know."""

import inspect
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, Literal, NamedTuple

from torch import nn

from ..origins import is_read_only, is_unrecognised
from ..private.of_torch import below_multi_grad_hook, hooks_of, hooks_of_weight
from .parts import find_model, output_layer, wrappers_of

Place = Literal["module", "logits", "weight"]
"""`logits` is after the model or its output layer."""

# `wandb.watch` logs weights and their gradients, and reads no output.
_TRACKERS = ("wandb",)


class Hook(NamedTuple):
    table: dict[int, Any]
    key: int
    place: Place
    name: str
    only_watches: bool
    """Whether the user says so."""


def find_hooks(models: Sequence[nn.Module], read_only_packages: Collection[str]) -> list[Hook]:
    """All but those of known packages."""
    return [
        Hook(table, key, place, _name_of(hook), _only_watches(hook, read_only_packages))
        for table, place in _tables(models)
        for key, registered in (table or {}).items()
        if _is_the_users(hook := below_multi_grad_hook(registered))
    ]


def has_unknown_hook(backbone: nn.Module, read_only_packages: Collection[str]) -> bool:
    """Whether a forward hook below it may do more than watch."""
    tables = (hooks_of(module, kind) for module in backbone.modules() for kind in ("forward_pre", "forward"))
    hooks = (hook for table in islice(tables, 2, None) for hook in table.values())
    return any(_is_the_users(hook) and not _only_watches(hook, read_only_packages) for hook in hooks)


def _tables(models: Sequence[nn.Module]) -> Iterator[tuple[Any, Place]]:
    owners: list[tuple[Any, bool]] = [(None, True)]
    for model in models:
        own = find_model(model)
        ends = (*wrappers_of(model), own, own.get_output_embeddings(), output_layer(model)) if own else ()
        owners += [(module, module in ends) for module in model.modules()]
        for weight in model.parameters():
            yield from ((table, "weight") for table in hooks_of_weight(weight))
    for owner, is_end in owners:
        yield hooks_of(owner, "forward"), "logits" if is_end else "module"
        for kind in ("forward_pre", "backward", "backward_pre"):
            yield hooks_of(owner, kind), "module"


def _only_watches(hook: Any, packages: Collection[str]) -> bool:
    return is_read_only(hook) or (not _is_an_operation(hook) and not is_unrecognised(hook, packages))


def _is_the_users(hook: Any) -> bool:
    return _is_an_operation(hook) or is_unrecognised(hook, _TRACKERS)


def _is_an_operation(hook: Any) -> bool:
    """NEFTune's, or an operation of torch's that the user has made a hook of, such as a partial `clamp`."""
    code = getattr(_function_of(hook), "__code__", None)
    return code is None or code.co_filename.endswith("functional.py") or "neftune" in code.co_name


def _function_of(hook: Any) -> Any:
    if isinstance(hook, partial):
        return _function_of(hook.func)
    return inspect.unwrap(hook if inspect.isroutine(hook) else hook.__call__)


def _name_of(hook: Any) -> str:
    function = _function_of(hook)
    return f"{getattr(function, '__module__', None) or 'torch'}.{function.__qualname__.replace('<locals>.', '')}"
