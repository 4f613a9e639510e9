"""Runs one pass through a trainer's models. Training, evaluation and the probe all come through here."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from ..hooktypes import ModelSupport
from ..passes.build import AnyPass, BackboneInputs, HostPass
from ..passes.spans import Spans
from ..protocols import Trainer
from ..samples.media import with_parts_joined
from ..samples.sides import by_side
from .attention.compiled import attending_within_bounds
from .attention.interface import attending_by_span
from .flatten import FlatRow, add_boundaries, flattening
from .loss.objective import Objective, Tokens
from .mixers import along_paths, find_mixers
from .parts import text_config
from .state_kernels import with_boundaries
from .tower import Tower

T = TypeVar("T")


@dataclass(frozen=True)
class ModelSetup:
    """How passes run on a trainer's models."""

    supports: Mapping[PreTrainedModel, ModelSupport] = field(default_factory=dict)
    """For the trained model and then any reference model, without their wrappers."""
    objective: Objective = field(default_factory=Tokens)
    trainer: Trainer | None = None
    """Needed where it computes the loss by a function of its own."""
    varlen: bool = False
    state_kernels: bool = False
    """Like `varlen`, whether that feature is used. Without it, recurrent layers get rows, padded to `multiple`."""
    multiple: int = 1
    compiled_for: int | None = None
    """A step's number of samples, for a compiled model."""

    @cached_property
    def configs(self) -> list[PretrainedConfig]:
        return [text_config(model) for model in self.supports]

    @cached_property
    def mixers(self) -> list[nn.Module]:
        return [mixer for model, support in self.supports.items() for mixer in find_mixers(model, support.mixers)]

    @cached_property
    def towers(self) -> list[Tower]:
        return [Tower(model) for model, support in self.supports.items() if support.media]

    @contextmanager
    def keeping_apart(self, spans: Spans, makes_masks: bool = True) -> Iterator[None]:
        """Within the block, no layer lets one sample of this flat row reach another."""
        with ExitStack() as stack:
            stack.enter_context(attending_by_span(self.configs, spans, self.varlen, makes_masks))
            if self.mixers and self.state_kernels:
                stack.enter_context(with_boundaries(self.mixers, list(map(len, spans.paths))))
            if self.mixers and (spans.forks or not self.state_kernels):
                stack.enter_context(along_paths(self.mixers, spans, self.multiple, in_one_row=self.state_kernels))
            for model, support in self.supports.items():
                if support.boundaries:
                    stack.enter_context(support.boundaries(model, spans.lengths))
            yield


def run_pass(step_pass: AnyPass, setup: ModelSetup, compute: Callable[[Any], T]) -> T:
    """Set the models up for this pass, have `compute` run it, and put the models back as they were.

    `compute` is the trainer's own code. It gets the inputs, and runs forward and, in training, backward.
    """
    if isinstance(step_pass, HostPass):
        return compute(step_pass.inputs)
    inputs, spans = with_parts_joined(step_pass.inputs), step_pass.spans
    with ExitStack() as stack:
        for tower in setup.towers:
            if spans and not spans.has_media:
                stack.enter_context(tower.without_types())
            if step_pass.blanks:
                stack.enter_context(tower.idling(step_pass.blanks))
        if spans:
            stack.enter_context(_on_flat_row(setup, inputs, spans, step_pass.inner))
        if step_pass.targets:
            for change in setup.objective.changes(setup.trainer, setup.supports, step_pass.targets):
                stack.enter_context(change)
        return compute(by_side(inputs) if setup.objective.sided else inputs)


@contextmanager
def _on_flat_row(
    setup: ModelSetup, inputs: dict[str, Any], spans: Spans, inner: BackboneInputs | None
) -> Iterator[None]:
    """Changes `inputs` where attention takes its boundaries as arguments."""
    if setup.compiled_for:  # A compiler notices no hook.
        with attending_within_bounds(inputs, spans, setup.configs[0], setup.varlen, setup.compiled_for):
            yield
        return
    row = FlatRow(spans, inner and replace(inner, inputs=with_parts_joined(inner.inputs)))
    if inner is None:  # Not in the hook, since some models call past their backbone.
        add_boundaries(inputs, spans, setup.configs[0])
    with ExitStack() as stack:
        stack.enter_context(setup.keeping_apart(spans))
        for backbone in dict.fromkeys(model.base_model for model in setup.supports):
            stack.enter_context(flattening(backbone, lambda *_: nullcontext(row)))
        yield
