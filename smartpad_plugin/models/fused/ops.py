"""Puts the fused operators in place for one pass, forward and backward."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from ...patching import Method, wrap_method
from ..parts import unwrap_model
from .lora import is_plain_lora, lora_forward
from .norms import fused_norm


class FusedOps:
    """A reference model gets them too, so that it rounds as the trained one does."""

    def __init__(self, models: Sequence[nn.Module], norms: bool) -> None:
        modules = dict.fromkeys(module for model in models for module in model.modules())
        self._generators = [own for own in dict.fromkeys(map(unwrap_model, models)) if hasattr(own, "generate")]
        self.adapters = list(filter(is_plain_lora, modules))
        self.norms = list(filter(fused_norm, modules)) if norms else []
        self._forwards = {module: partial(lora_forward, module) for module in self.adapters}
        self._forwards |= {module: partial(norm, module) for module in self.norms if (norm := fused_norm(module))}

    @contextmanager
    def active(self) -> Iterator[None]:
        self._install()
        try:
            yield
        finally:
            self._remove()

    @contextmanager
    def sparing_generation(self) -> Iterator[None]:
        """Around a loss, which may generate while they are active."""
        with ExitStack() as stack:
            for model in self._generators:
                stack.enter_context(wrap_method(model, "generate", self._generate))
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
