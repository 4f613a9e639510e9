"""Sets, for one pass, which layers keep their activations, and what the others save."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from types import MethodType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ...config.trainer import Checkpointing
from ...patching import Method, shadow_attr, wrap_method
from ...private.of_models import CHECKPOINT_FUNCTION
from ...step.ladder import Saves
from ...step.memory import LayerCall
from ..parts import compute_dtype, find_model
from .offload import offloading
from .tiles import known_mlp, spared_bytes, with_tiles

_FLAG, _OF_WRAPPER = "gradient_checkpointing", "checkpoint_fn"


class Watch(Protocol):
    """Measures a layer's call while it runs it."""

    def kept(self, call: LayerCall, run: Callable[[], Any]) -> Any: ...

    def checkpointed(self, call: LayerCall, function: Method, checkpoint: Callable[[Method], Any]) -> Any: ...


class _Plan(NamedTuple):
    saves: Saves
    multiple: int
    watch: Watch | None
    stops_early: bool


class Layers:
    """All that can be checkpointed: transformers' layers, and the wrappers of FSDP's activation checkpointing."""

    def __init__(self, model: nn.Module) -> None:
        self._parents = dict(_find(model, model))
        own = find_model(model)
        text = set(own.get_decoder().modules()) if own else ()
        self._layers = sorted(self._parents, key=lambda layer: layer in text)  # Towers run first.
        self._weights = {layer: list(layer.parameters()) for layer in self._layers}
        self._offloads = any(type(module).__name__ == "OffloadWrapper" for module in model.modules())
        self._kinds = set(map(_kind, self._layers))
        self._calls: Counter[nn.Module] = Counter()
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
    def has_known_mlps(self) -> bool:
        return any(map(known_mlp, self._layers))

    @cached_property
    def _dense_and_reentrant(self) -> dict[nn.Module, list[nn.Parameter]]:
        """Each with the weights of its adapters."""
        found = (layer for layer in self._layers if _kind(layer) == "reentrant" and known_mlp(layer))
        return {layer: [weight for name, weight in layer.named_parameters() if "lora_" in name] for layer in found}

    def _may_stop_early(self, layer: nn.Module) -> bool:
        """The other kind fails if a router chooses otherwise the second time, or PEFT has thawed a weight by then."""
        adapters = self._dense_and_reentrant.get(layer)
        # Without autocast LoRA is PEFT's code, which has the frozen product first, and so would spare nothing.
        return adapters is not None and all(
            weight.requires_grad and torch.is_autocast_enabled(weight.device.type) for weight in adapters
        )

    @property
    def calls(self) -> int:
        """Like `most_calls`, of the last pass."""
        return max([1, *self._calls.values()])

    def kept_by_host(self) -> list[bool]:
        return [self._checkpoint_of(layer) is None for layer in self._layers]

    @contextmanager
    def saving(
        self, saves: Saves, multiple: int = 1, watch: Watch | None = None, stops_early: bool = False
    ) -> Iterator[None]:
        """The layers that the host does not checkpoint count as the last. `multiple` is that of a tile's length.

        With `stops_early`, a dense layer's reentrant checkpoint becomes the other kind, which computes only what the
        backward pass needs. The layers are changed only within each call of their parent, since TRL reads and
        sets checkpointing between calls.
        """
        self._calls.clear()
        members: dict[nn.Module, list[tuple[int, nn.Module]]] = {}
        for number, layer in enumerate(sorted(self._layers, key=lambda layer: self._checkpoint_of(layer) is None)):
            members.setdefault(self._parents[layer], []).append((number, layer))
        plan = _Plan(saves, multiple, watch, stops_early)
        with ExitStack() as stack:
            for parent, own in members.items():
                stack.enter_context(wrap_method(parent, "forward", partial(self._run, parent, own, plan)))
            yield
        self.most_calls = max(self.most_calls, self.calls)

    def _checkpoint_of(self, layer: nn.Module) -> Any:
        """The host's function, or None if that does not checkpoint this layer. LLaMA-Factory's skips frozen ones."""
        function = _function_of(layer)
        is_skipped = _is_llamafactorys(function) and not any(weight.requires_grad for weight in self._weights[layer])
        return None if is_skipped else function

    def _run(
        self,
        parent: nn.Module,
        layers: list[tuple[int, nn.Module]],
        plan: _Plan,
        forward: Method,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._calls[parent] += torch.is_grad_enabled()
        kept = plan.saves.kept
        if self._calls[parent] > self.most_calls:  # No earlier pass made this call, so it has not been planned for.
            kept = min(kept, sum(self.kept_by_host()))
        with ExitStack() as stack:
            for number, layer in layers if torch.is_grad_enabled() else ():
                changes = self._checkpointing if number < len(self) - kept else self._keeping
                for change in changes(number, layer, plan):
                    stack.enter_context(change)
            return forward(*args, **kwargs)

    def _checkpointing(self, number: int, layer: nn.Module, plan: _Plan) -> Iterator[AbstractContextManager[None]]:
        stock = self._checkpoint_of(layer)
        if switches := plan.stops_early and stock and self._may_stop_early(layer):
            stock = partial(_without_reentry, stock)
        if stock is None or switches or plan.watch or plan.saves.tiled or plan.saves.offloaded:
            function = partial(self._checkpoint, number, layer, plan, stock)
            yield shadow_attr(layer, **{_FLAG: True, _name_of_function(layer): function})

    def _keeping(self, number: int, layer: nn.Module, plan: _Plan) -> Iterator[AbstractContextManager[None]]:
        """A kind of checkpoint that has come since the rules were applied stays."""
        stock = self._checkpoint_of(layer)
        if stock and _kind(layer) not in {"plain", *self._kinds} - {"other"}:
            return
        if stock:
            yield shadow_attr(layer, **{_name_of_function(layer): partial(_keep, stock)})
        if plan.watch:
            yield wrap_method(layer, "forward", partial(self._watch, number, layer, plan.watch))

    def _watch(self, number: int, layer: nn.Module, watch: Watch, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        call = self._call_of(number, layer, _first_tensor(args), is_kept=True)
        return watch.kept(call, partial(forward, *args, **kwargs))

    def _checkpoint(
        self, number: int, layer: nn.Module, plan: _Plan, stock: Any, function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if stock is None:
            stock, (function, args) = partial(checkpoint, use_reentrant=False), _without_cache(function, args)
        states = _first_tensor(args)
        call = self._call_of(number, layer, states, is_kept=False)
        call.is_offloaded = states is not None and number < plan.saves.offloaded
        if states is not None and number >= len(self) - plan.saves.tiled and (mlp := known_mlp(layer)):
            function = partial(with_tiles, mlp, plan.multiple, function)
            call.mlp_bytes = spared_bytes(mlp, states, compute_dtype(states).itemsize)

        def checkpointed(given: Method) -> Any:
            # The hosts' wrappers find the layer through a partial of a bound method.
            bound = partial(MethodType(lambda _, *own, **named: given(*own, **named), layer))
            with offloading(states) if states is not None and call.is_offloaded else nullcontext():
                return stock(bound, *args, **kwargs)

        return plan.watch.checkpointed(call, function, checkpointed) if plan.watch else checkpointed(function)

    def _call_of(self, number: int, layer: nn.Module, states: Tensor | None, is_kept: bool) -> LayerCall:
        """Autocast and FP8 keep a copy of each weight that they cast."""
        casts = states is not None and compute_dtype(states).itemsize == 2
        copied = (weight for weight in self._weights[layer] if weight.requires_grad or (casts and weight.itemsize == 4))
        input_bytes = 0 if states is None else states.numel() * states.itemsize
        return LayerCall(number, is_kept, False, input_bytes, weight_bytes=2 * sum(map(torch.numel, copied)))


def _first_tensor(args: tuple[Any, ...]) -> Tensor | None:
    """A layer's hidden states."""
    return args[0] if args and isinstance(args[0], Tensor) else None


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


def _name_of_function(layer: nn.Module) -> str:
    return _OF_WRAPPER if _OF_WRAPPER in vars(layer) else CHECKPOINT_FUNCTION


def _function_of(layer: nn.Module) -> Any:
    own = vars(layer)
    return own.get(_OF_WRAPPER) or (own.get(CHECKPOINT_FUNCTION) if own.get(_FLAG) else None)


def _kind(layer: nn.Module) -> Checkpointing:
    if (function := _function_of(layer)) is None:
        return "off"
    function = getattr(function, "__wrapped__", function) if _is_llamafactorys(function) else function
    if not (isinstance(function, partial) and function.func is checkpoint) or "context_fn" in function.keywords:
        return "other"
    return "plain" if function.keywords.get("use_reentrant") is False else "reentrant"


def _is_llamafactorys(function: Any) -> bool:
    """Its wrapper skips frozen layers, and gives the others an input that asks for a gradient."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("llamafactory.")


def _without_cache(function: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """A layer that runs again would fill the cache twice. The model keeps its cache, on which its masks depend."""
    emptied = {name: None for name, value in function.keywords.items() if _is_cache(value)}
    return partial(function, **emptied), tuple(None if _is_cache(value) else value for value in args)


def _is_cache(value: Any) -> bool:
    return any(cls.__name__.endswith("Cache") for cls in type(value).__mro__)  # Some hybrids have a class of their own.


def _keep(stock: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return stock(function, *args, **kwargs) if _gives_no_gradient(stock, args) else function(*args, **kwargs)


def _without_reentry(stock: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _gives_no_gradient(stock, args):
        return stock(function, *args, **kwargs)
    options = getattr(stock, "__wrapped__", stock).keywords | {"use_reentrant": False}
    return checkpoint(function, *args, **options, **kwargs)


def _gives_no_gradient(stock: Any, args: tuple[Any, ...]) -> bool:
    """Unless an input asks for a gradient, reentrant checkpointing gives a layer none. It then stays as it is."""
    reentrant = isinstance(stock, partial) and stock.keywords.get("use_reentrant") is not False
    return reentrant and not any(getattr(argument, "requires_grad", False) for argument in args)
