"""Runs one pass through a trainer's models."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ..hooktypes import ModelSupport
from ..passes.build import Pass
from ..samples.media import with_parts_joined
from ..samples.sides import by_side
from .attention.compiled import CompiledFlattener
from .flatten import Flattener
from .loss.objective import Objective
from .mixers import find_mixers, in_rows
from .parts import unwrap_model
from .state_kernels import with_boundaries
from .tower import Tower

Compute = Callable[[dict[str, Any]], Any]
"""The trainer's own code. It gets a pass's inputs, and runs forward and, in training, backward."""


class Models:
    """The trained model and any reference model. `varlen` allows PyTorch's variable-length kernel.

    With `restarts`, the kernels of recurrent layers get the boundaries. Otherwise those layers get rows, which are
    padded to `multiple`. `compiled_for` is a step's number of samples, for a compiled model.
    """

    def __init__(
        self,
        models: Sequence[Any],
        support_of: Callable[[Any], ModelSupport],
        varlen: bool,
        restarts: bool = False,
        multiple: int = 1,
        compiled_for: int | None = None,
    ) -> None:
        compiled = CompiledFlattener(models[0], varlen, compiled_for) if compiled_for else None
        self.flattener: Any = compiled or Flattener(models, varlen)
        self.supports = {unwrap_model(model): support_of(model) for model in models}
        self.mixers = [each for model, support in self.supports.items() for each in find_mixers(model, support.mixers)]
        self.towers = [Tower(model) for model, support in self.supports.items() if support.media]
        self.restarts, self.multiple = restarts, multiple
        self.linear = False
        """Whether attention last ran in one kernel for the row, whose memory is in proportion to the tokens."""


def run_pass(each: Pass, models: Models, objective: Objective, trainer: Any, compute: Compute) -> Any:
    """Set the models up for this pass, have `compute` run it, and put the models back as they were."""
    inputs, spans, linear = with_parts_joined(each.inputs), each.spans, None
    inner = each.inner and replace(each.inner, inputs=with_parts_joined(each.inner.inputs))
    with ExitStack() as stack:
        for tower in models.towers:
            if spans and not spans.has_media:
                stack.enter_context(tower.without_types())
            if each.blanks:
                stack.enter_context(tower.idling(each.blanks))
        if spans:
            linear = stack.enter_context(models.flattener.flattened(inputs, spans, inner))
            if models.mixers and models.restarts:
                stack.enter_context(with_boundaries(models.mixers, spans))
            elif models.mixers:
                stack.enter_context(in_rows(models.mixers, spans, models.multiple))
            for model, support in models.supports.items():
                if support.boundaries:
                    stack.enter_context(support.boundaries(model, spans.lengths))
        for change in objective.changes(trainer, models.supports, each.targets) if each.targets else ():
            stack.enter_context(change)
        output = compute(by_side(inputs) if objective.sided else inputs)
    models.linear = linear() if linear else models.linear
    return output
