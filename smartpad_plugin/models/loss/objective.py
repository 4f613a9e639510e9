"""What a step optimises: how its batches are read, what the trainer is handed, and who computes the loss."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import nn
from transformers import PreTrainedModel

from ...arrays import Ints
from ...hooktypes import Loss, ModelSupport
from ...passes.build import Pass, Targets
from ...patching import comes_from, patch_attr
from ...planning.strategy import Strategy
from ...protocols import Trainer
from ...samples.samples import Samples
from ..parts import output_layer
from .output_layer import fused_on_labelled, logits_of_answers, logits_of_labelled, loss_from_logits, loss_in_chunks
from .token_loss import weighted

Reader = Callable[[Sequence[Any]], Samples]
Changes = Iterator[AbstractContextManager[Any]]


@dataclass(frozen=True)
class Tokens:
    """A weighted sum over the labelled tokens."""

    by: Literal["model", "smartpad", "trainer"] = "model"
    """Who computes it. Only the model cannot give each label a weight of its own."""
    skips: bool = False
    """Whether the output layer, or the model's fused loss, gets only the positions that have a label."""
    summed: bool = False
    """Whether it is divided by the trainer's count of labels, where that has one, and not by a micro-batch's own."""
    once: bool = False
    """Whether the output layer cannot run again in the backward pass, and so gets no chunks."""
    rows, reads, sided = 1, "row", False

    @property
    def weighs_labels(self) -> bool:
        return self.by != "model"

    @property
    def full_logits(self) -> bool:
        """Whether a pass's logits may exist all at once."""
        return not self.skips or self.by == "trainer" or self.once

    def read(self, reader: Reader, batches: Sequence[Any], counts: Sequence[Any]) -> Samples:
        """`counts` holds the trainer's count of labels for each micro-batch, or None. Raises Unsuitable."""
        denominators = [float(count) if self.summed and count is not None else None for count in counts]
        return reader(batches).over_labels(denominators)

    def ends(self, samples: Samples) -> Ints | None:
        return None

    def scale(self, step_pass: Pass) -> float:
        return 1

    def changes(
        self, trainer: Trainer | None, supports: Mapping[PreTrainedModel, ModelSupport], targets: Targets
    ) -> Changes:
        """Yield what makes the first of these models, or the trainer, compute this loss."""
        model, support = next(iter(supports.items()))
        if self.by == "smartpad":
            yield loss_in_chunks(model, targets, support, self.once) if self.skips else loss_from_logits(model, targets)
        elif self.skips:
            yield fused_on_labelled(model, targets) if self.by == "model" else logits_of_labelled(model, targets)
        if self.by == "trainer":
            assert trainer is not None
            name = "compute_loss_func" if trainer.compute_loss_func else "label_smoother"
            yield patch_attr(trainer, **{name: partial(weighted, getattr(trainer, name), targets, self.skips)})


@dataclass(frozen=True)
class Pairs:
    """A mean over preference pairs, which the trainer computes from rows."""

    reads: Literal["row", "answer", "end"] = "row"
    """What the trainer gets of each row."""
    sided: bool = False
    """Whether it takes the chosen and the rejected rows in fields of their own."""
    rows = 2
    weighs_labels = summed = False

    @property
    def skips(self) -> bool:
        return self.reads != "row"

    @property
    def full_logits(self) -> bool:
        return not self.skips

    def read(self, reader: Reader, batches: Sequence[Any], counts: Sequence[Any]) -> Samples:
        return reader(batches)

    def ends(self, samples: Samples) -> Ints | None:
        """How many tokens at the end of each row the trainer gets. A model needs a label and the token before it."""
        return samples.answers if self.reads == "answer" else samples.lengths.clip(max=2) if self.skips else None

    def scale(self, step_pass: Pass) -> float:
        """The trainer takes the mean over a pass's pairs, which may be more or fewer than a micro-batch's."""
        return step_pass.weight

    def changes(
        self, trainer: Trainer | None, supports: Mapping[PreTrainedModel, ModelSupport], targets: Targets
    ) -> Changes:
        yield from (logits_of_answers(model, targets) for model in supports)


Objective = Tokens | Pairs


def objective_of(strategy: Strategy, loss: Loss, model: nn.Module, sided: bool = False) -> Objective:
    skips = strategy.uses("skip")
    if strategy.only_isolates:
        return Tokens()
    if strategy.pairs:
        return Pairs(loss.reads if skips else "row", sided)
    # accelerate has Transformer Engine's FP8 on only within the model's `forward`.
    once = skips and any(comes_from(type(part), ["transformer_engine"]) for part in output_layer(model).modules())
    if not strategy.uses("weigh"):
        return Tokens("model", skips, strategy.sums_labels, once)
    return Tokens("trainer" if loss.by_function else "smartpad", skips, strategy.sums_labels, once)
