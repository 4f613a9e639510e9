"""Chooses, for one pass, which layers keep their activations and which are computed again in the backward pass."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ..config.trainer import Checkpointing
from ..patching import shadow_attr, wrap_method
from ..private.of_models import CHECKPOINT_FUNCTION
from .parts import find_model

Watch = Callable[[int, Callable[..., Any], Callable[..., Any]], Any]
"""Gets a checkpointed layer's number, its function, and what checkpoints a function with the call's arguments."""

_FLAG, _OF_WRAPPER = "gradient_checkpointing", "checkpoint_fn"


class Layers:
    """All that can be checkpointed: transformers' layers, and the wrappers of FSDP's activation checkpointing."""

    def __init__(self, model: nn.Module) -> None:
        self._parents = dict(_find(model, model))
        own = find_model(model)
        text = set(own.get_decoder().modules()) if own else ()
        self._layers = sorted(self._parents, key=lambda layer: layer in text)  # Towers run first.
        self._offloads = any(type(module).__name__ == "OffloadWrapper" for module in model.modules())
        self._kinds = set(map(_kind, self._layers))
        self._calls: Counter[Any] = Counter()
        self.most_calls = 1
        """How often any pass so far has run a layer with a gradient."""

    def __len__(self) -> int:
        return len(self._layers)

    @property
    def kind(self) -> Checkpointing:
        """The most restrictive of the layers'."""
        order: tuple[Checkpointing, ...] = ("other", "reentrant", "plain")
        return "other" if self._offloads else next((kind for kind in order if kind in self._kinds), "off")

    @property
    def calls(self) -> int:
        """Like `most_calls`, of the last pass."""
        return max([1, *self._calls.values()])

    def kept_by_host(self) -> int:
        return sum(_function_of(layer) is None for layer in self._layers)

    @contextmanager
    def keeping(self, count: int, watch: Watch | None = None) -> Iterator[None]:
        """The last `count` layers keep their activations. Those that the host does not checkpoint count as the last.

        They are changed only within each call of their parent, since TRL reads and sets checkpointing between calls.
        A call that no earlier pass made has not been planned for, and keeps no more than the host would.
        """
        self._calls.clear()
        members: dict[Any, list[tuple[int, Any]]] = {}
        for number, layer in enumerate(sorted(self._layers, key=lambda layer: _function_of(layer) is None)):
            members.setdefault(self._parents[layer], []).append((number, layer))
        with ExitStack() as stack:
            for parent, own in members.items():
                stack.enter_context(wrap_method(parent, "forward", partial(self._run, parent, own, count, watch)))
            yield
        self.most_calls = max(self.most_calls, self.calls)

    def _run(
        self,
        parent: nn.Module,
        layers: list[tuple[int, Any]],
        count: int,
        watch: Watch | None,
        forward: Any,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._calls[parent] += torch.is_grad_enabled()
        first_kept = len(self) - (count if self._calls[parent] <= self.most_calls else min(count, self.kept_by_host()))
        with ExitStack() as stack:
            for number, layer in layers if torch.is_grad_enabled() else ():
                function, name = _function_of(layer), _OF_WRAPPER if _OF_WRAPPER in vars(layer) else CHECKPOINT_FUNCTION
                if number >= first_kept:
                    if function and _kind(layer) in {"plain", *self._kinds} - {"other"}:
                        stack.enter_context(shadow_attr(layer, **{name: partial(_keep, function)}))
                    continue
                if function is None:
                    stack.enter_context(shadow_attr(layer, **{_FLAG: True, CHECKPOINT_FUNCTION: _added}))
                if watch:
                    watched = partial(_watched, watch, number, layer, function)
                    stack.enter_context(shadow_attr(layer, **{name: watched}))
            return forward(*args, **kwargs)


def _find(module: nn.Module, parent: nn.Module) -> Iterator[tuple[Any, Any]]:
    """Each with the nearest module above it that is called."""
    wraps = _OF_WRAPPER in vars(module)
    if isinstance(module, GradientCheckpointingLayer):
        wraps = getattr(module, _FLAG) or not any(_OF_WRAPPER in vars(inner) for inner in module.modules())
    if wraps:
        yield module, parent
        return
    for child in module.children():
        yield from _find(child, parent if isinstance(module, nn.ModuleList | nn.ModuleDict) else module)


def _function_of(layer: nn.Module) -> Any:
    own = vars(layer)
    return own.get(_OF_WRAPPER) or (own.get(CHECKPOINT_FUNCTION) if own.get(_FLAG) else None)


def _kind(layer: nn.Module) -> Checkpointing:
    if (function := _function_of(layer)) is None:
        return "off"
    function = _below_the_host(function)
    if not (isinstance(function, partial) and function.func is checkpoint) or "context_fn" in function.keywords:
        return "other"
    return "plain" if function.keywords.get("use_reentrant") is False else "reentrant"


def _below_the_host(function: Any) -> Any:
    """LLaMA-Factory's wrapper skips frozen layers, and gives the others an input that asks for a gradient."""
    wrapper = getattr(function, "__globals__", {}).get("__name__", "").startswith("llamafactory.")
    return getattr(function, "__wrapped__", function) if wrapper else function


def _added(function: Any, /, *args: Any) -> Any:
    function, args = _without_cache(function, args)
    return checkpoint(function, *args, use_reentrant=False)


def _without_cache(function: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """A layer that runs again would fill the cache twice. The model keeps its cache, on which its masks depend."""
    emptied = {name: None for name, value in function.keywords.items() if _is_cache(value)}
    return partial(function, **emptied), tuple(None if _is_cache(value) else value for value in args)


def _is_cache(value: Any) -> bool:
    return any(cls.__name__.endswith("Cache") for cls in type(value).__mro__)  # Some hybrids have a class of their own.


def _keep(stock: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Unless an input asks for a gradient, reentrant checkpointing gives a layer none. It then stays."""
    reentrant = isinstance(stock, partial) and stock.keywords.get("use_reentrant") is not False
    if reentrant and not any(getattr(argument, "requires_grad", False) for argument in args):
        return stock(function, *args, **kwargs)
    return function(*args, **kwargs)


def _watched(
    watch: Watch, number: int, layer: nn.Module, stock: Any, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if stock is None:
        stock, (function, args) = partial(checkpoint, use_reentrant=False), _without_cache(function, args)

    def checkpointed(given: Callable[..., Any]) -> Any:
        # The hosts' wrappers find the layer through a partial of a bound method.
        return stock(partial(MethodType(lambda _, *own, **named: given(*own, **named), layer)), *args, **kwargs)

    return watch(number, function, checkpointed)
