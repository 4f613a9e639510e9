"""Gives each label of a pass its weight, and keeps the other positions away from the output layer.

Each function changes the model only inside its block. The model's own `forward` still runs, and the output layer is
called once, as a module, so that ZeRO-3 and FSDP gather its weights as they always do.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ...data.collation.fields import IGNORE_INDEX
from ...hooktypes import ModelSupport
from ...passes.build import Targets
from ...patching import Method, wrap_method
from ..parts import output_layer, text_config, with_hidden_states
from .cross_entropy import is_plain_linear, linear_loss, loss_through_layer


@contextmanager
def fused_on_labelled(model: PreTrainedModel, targets: Targets) -> Iterator[None]:
    def relabel(forward: Method, *args: Any, **kwargs: Any) -> Any:
        # The model shifts its labels by one position. The last target is always padding.
        return forward(*args, **{**kwargs, "labels": targets.labels.roll(1)[None]})

    def select(backbone: nn.Module, args: Any, output: Any) -> Any:
        return with_hidden_states(output, _at_targets(output[0], targets))

    with wrap_method(model, "forward", relabel), model.base_model.register_forward_hook(select):
        yield


def loss_from_logits(model: nn.Module, targets: Targets) -> AbstractContextManager[None]:
    def weigh(forward: Method, *args: Any, labels: torch.Tensor, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        logits = output["logits"].flatten(0, 1).float()
        shifted = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX).flatten().to(logits.device)
        losses = nn.functional.cross_entropy(logits, shifted, reduction="none").to(labels.device)
        return type(output)(**{**output, "loss": (losses[targets.positions] * targets.weights).sum()})

    return wrap_method(model, "forward", weigh)


@contextmanager
def logits_of_labelled(model: nn.Module, targets: Targets) -> Iterator[None]:
    with output_layer(model).register_forward_pre_hook(lambda _, args: (_at_targets(args[0], targets),), prepend=True):
        yield


@contextmanager
def loss_in_chunks(model: nn.Module, targets: Targets, support: ModelSupport, once: bool = False) -> Iterator[None]:
    """With `once`, a layer that is more than a product gets all targets in one call."""
    layer = output_layer(model)
    losses: list[torch.Tensor] = []

    def in_chunks(forward: Method, hidden: torch.Tensor) -> torch.Tensor:
        own = targets.to(hidden.device)
        if is_plain_linear(layer, forward):
            loss = linear_loss(layer, hidden[0], own, support)
        else:
            vocabulary = None if once else text_config(model).vocab_size
            loss = loss_through_layer(layer, forward, vocabulary, hidden[0], own, support)
        # It leaves in place of the logits, because ZeRO-3 and FSDP hang their backward hooks on a layer's result.
        return loss.reshape(1, 1, 1)

    def without_labels(forward: Method, *args: Any, labels: torch.Tensor, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        (loss,) = losses
        losses.clear()
        return type(output)(**{**output, "loss": loss.reshape(()).to(labels.device), "logits": None})

    with (
        wrap_method(model, "forward", without_labels),
        wrap_method(layer, "forward", in_chunks),
        logits_of_labelled(model, targets),
        # A copy, since some models scale their logits in place.
        layer.register_forward_hook(lambda _, __, loss: losses.append(loss.clone())),
    ):
        yield


@contextmanager
def logits_of_answers(model: nn.Module, targets: Targets) -> Iterator[None]:
    """The other positions get logits of 0, which the loss masks."""
    layer = output_layer(model)
    shapes: list[torch.Size] = []

    def select(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        shapes.append(args[0].shape[:-1])
        return (_at_targets(args[0], targets),)

    def spread(layer: nn.Module, args: Any, logits: torch.Tensor) -> torch.Tensor:
        shape, places = shapes.pop(), targets.positions[: targets.count].to(logits.device)
        rows = logits.new_zeros(shape.numel(), logits.shape[-1])
        # `index_copy_` would keep its source for the backward pass.
        return rows.index_put_((places,), logits.squeeze(0)[: targets.count]).view(*shape, -1)

    with layer.register_forward_pre_hook(select, prepend=True), layer.register_forward_hook(spread):
        yield


def _at_targets(hidden: torch.Tensor, targets: Targets) -> torch.Tensor:
    return hidden.flatten(0, 1).index_select(0, targets.positions.to(hidden.device))[None]
