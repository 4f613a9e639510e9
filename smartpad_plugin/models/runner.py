"""Sets a trainer's models up for one pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from ..hooktypes import ModelSupport
from ..step.passes import Pass, Targets
from .compiled import CompiledFlattener
from .flatten import Flattener
from .mixers import find_mixers, in_rows
from .output import (
    LossRoute,
    fused_on_labelled,
    logits_of_answers,
    logits_of_labelled,
    loss_from_logits,
    loss_in_chunks,
)
from .parts import unwrap_model
from .state_kernels import with_boundaries
from .tower import Tower


class Runner:
    """`models` are the trained one and any reference model. `varlen` allows PyTorch's variable-length kernel.

    With `restarts`, the kernels of recurrent layers get the boundaries. Otherwise those layers get rows, which are
    padded to `multiple`. `compiled_for` is a step's number of samples, for a compiled model.
    """

    def __init__(
        self,
        models: Sequence[Any],
        support_of: Callable[[Any], ModelSupport],
        varlen: bool,
        route: LossRoute = "model",
        multiple: int = 1,
        restarts: bool = False,
        compiled_for: int | None = None,
    ) -> None:
        self.route = route
        self._model = unwrap_model(models[0])
        self._flattener: Any = (
            CompiledFlattener(models[0], varlen, compiled_for) if compiled_for else Flattener(models, varlen)
        )
        self._supports = {unwrap_model(model): support_of(model) for model in models}
        self._mixers = [
            each for model, support in self._supports.items() for each in find_mixers(model, support.mixers)
        ]
        self._towers = [Tower(model) for model, support in self._supports.items() if support.media]
        self._multiple = multiple
        self._restarts = restarts

    @contextmanager
    def running(self, each: Pass) -> Iterator[dict[str, Any]]:
        """Yield the inputs for the trainer's own code. Stay inside until the backward pass is done."""
        inputs = dict(each.inputs)
        with ExitStack() as stack:
            for tower in self._towers:
                if each.spans is not None and not each.spans.has_media:
                    stack.enter_context(tower.without_types())
                if each.blanks:
                    stack.enter_context(tower.idling(each.blanks))
            if each.spans is not None:
                stack.enter_context(self._flattener.flattened(inputs, each.spans, each.inner))
                if self._mixers and self._restarts:
                    stack.enter_context(with_boundaries(self._mixers, each.spans))
                elif self._mixers:
                    stack.enter_context(in_rows(self._mixers, each.spans.lengths, self._multiple))
                for model, support in self._supports.items():
                    if support.boundaries:
                        stack.enter_context(support.boundaries(model, each.spans.lengths))
            if each.targets is not None and self.route == "answers":
                for model in self._supports:
                    stack.enter_context(logits_of_answers(model, each.targets))
            elif each.targets is not None:
                stack.enter_context(self._computing_loss(each.targets))
            yield inputs

    def _computing_loss(self, targets: Targets) -> AbstractContextManager[None]:
        if self.route == "chunks":
            return loss_in_chunks(self._model, targets, self._supports[self._model])
        ways = {"fused": fused_on_labelled, "logits": loss_from_logits, "labelled": logits_of_labelled}
        return ways[self.route](self._model, targets) if self.route in ways else nullcontext()
