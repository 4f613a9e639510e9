"""Puts the fused operators in place for one pass, forward and backward."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import Any

from torch import nn

from ...patching import Method, wrap_method
from ..parts import find_model
from .lora import LoraForward, is_plain_lora
from .norms import fused_norm


class FusedOps:
    """A reference model gets them too, so that it rounds as the trained one does."""

    def __init__(self, models: Sequence[nn.Module], norms: bool) -> None:
        modules = dict.fromkeys(module for model in models for module in model.modules())
        self._models = list(dict.fromkeys(filter(None, map(find_model, models))))
        self.adapters = list(filter(is_plain_lora, modules))
        found = {module: norm for module in modules if norms and (norm := fused_norm(module))}
        self.norms = list(found)
        self._forwards: dict[nn.Module, Method] = {module: LoraForward(module) for module in self.adapters}
        self._forwards |= {module: partial(norm, module) for module, norm in found.items()}

    @contextmanager
    def active(self) -> Iterator[None]:
        """A step may generate, which runs the libraries' own code."""
        with ExitStack() as stack:
            for model, name in product(self._models, ("generate", "generate_batch")):
                if hasattr(model, name):
                    stack.enter_context(wrap_method(model, name, self._generate))
            stack.callback(self._remove)
            self._install()
            yield

    def _generate(self, generate: Method, *args: Any, **kwargs: Any) -> Any:
        self._remove()
        try:
            return generate(*args, **kwargs)
        finally:
            self._install()

    def _install(self) -> None:
        """Hundreds of modules in each pass are too many for `wrap_method`. A `forward` that others have set stays."""
        for module, forward in self._forwards.items():
            vars(module).setdefault("forward", forward)

    def _remove(self) -> None:
        for module, forward in self._forwards.items():
            if vars(module).get("forward") is forward:
                del vars(module)["forward"]
