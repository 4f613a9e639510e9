"""Runs a few samples through the trainer's own loss and back, once as a micro-batch and once as passes."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..data.tokens import input_embedding
from ..models.parts import unwrap_model
from ..models.runner import ModelSetup, run_pass
from ..passes.build import AnyPass, HostPass
from ..patching import patch_attr
from .tolerances import GRADIENT, GRADIENT_SIZE, PAIR_LOSS, TOKEN_LOSS, loss_differs

# The smallest weights, such as norms and adapters. Gradients of all would take as much memory as the model.
_COMPARED_WEIGHTS = 1 << 21
# Several outcomes are held at once, so each keeps about this many entries of a weight's gradient.
_COMPARED_OF_EACH = 1024
# Keeps float16's gradients clear of zero.
_LOSS_SCALE = 64


class _Outcome(NamedTuple):
    loss: float
    by_token: torch.Tensor | None = None
    """The gradient at the embedding's output, with a line for each id. No layout changes its shape."""
    by_weight: torch.Tensor | None = None


@dataclass
class Rehearsal:
    """`batch` is the micro-batch, and `ids` holds its real tokens.

    Gradients are compared if `backward` allows, and never reach a weight's `grad`.
    """

    model: nn.Module
    loss_of: Callable[[dict[str, Any]], torch.Tensor]
    batch: dict[str, Any]
    ids: torch.Tensor
    precise: bool
    pairs: bool
    backward: bool

    def __post_init__(self) -> None:
        self._embedding, self._weights = input_embedding(unwrap_model(self.model)), _smallest(self.model.parameters())
        self.ids, self.backward = self.ids.unique(), self.backward and self._embedding is not None

    def check(
        self, passes: Sequence[AnyPass], setup: ModelSetup, total: Callable[[torch.Tensor], torch.Tensor] | None = None
    ) -> str | None:
        """Why these passes do not train as the micro-batch does, or None. `total` adds up the ranks that share them."""
        expected, found = self._as_micro_batch, self._run(passes, setup)
        if total:
            gradients = (
                gradient if gradient is None else total(gradient) for gradient in (found.by_token, found.by_weight)
            )
            found = _Outcome(float(total(torch.tensor(found.loss, device=self.ids.device))), *gradients)
        if self._loss_differs(found.loss, expected.loss):
            return "in the probe, the trainer's loss changed with the layout"
        return "in the probe, the gradient changed with the layout" if self._gradient_differs(found, expected) else None

    @cached_property
    def _as_micro_batch(self) -> _Outcome:
        if self.backward:
            # Reentrant checkpointing in a model's own code refuses to hand gradients out.
            with suppress(RuntimeError):
                return self._run([HostPass(self.batch)], ModelSetup())
        self.backward = False
        return self._run([HostPass(self.batch)], ModelSetup())

    def _run(self, passes: Sequence[AnyPass], setup: ModelSetup) -> _Outcome:
        if not self.backward:
            return _Outcome(
                sum(float(run_pass(step_pass, setup, self._loss_of)) * step_pass.scale for step_pass in passes)
            )
        outcomes = [
            run_pass(step_pass, setup, partial(self._with_gradients, scale=step_pass.scale)) for step_pass in passes
        ]
        totals: list[Any] = [sum(values) for values in zip(*outcomes, strict=True)]
        return _Outcome(*totals)

    def _loss_of(self, inputs: dict[str, Any]) -> torch.Tensor:
        return self.loss_of(dict(inputs))  # Some trainers pop the labels.

    def _with_gradients(self, inputs: dict[str, Any], scale: float) -> _Outcome:
        ids: list[torch.Tensor] = []
        taps: list[torch.Tensor] = []

        def tap(module: nn.Module, args: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
            if not (torch.is_grad_enabled() and args and output.shape[:-1] == args[0].shape):
                return output
            ids.append(args[0].flatten().to(self.ids.device))
            taps.append(torch.zeros_like(output, requires_grad=True))
            return output + taps[-1]

        with torch.enable_grad(), self._embedding.register_forward_hook(tap), self._output_layer_frozen():
            loss = self._loss_of(inputs) * scale
            found = torch.autograd.grad(loss * _LOSS_SCALE, [*taps, *self._weights], materialize_grads=True)
        spaced = (gradient.flatten()[:: gradient.numel() // _COMPARED_OF_EACH | 1] for gradient in found[len(taps) :])
        gradients = [gradient.to(self.ids.device, torch.float32) for gradient in (*found[: len(taps)], *spaced)]
        by_token = torch.zeros(len(self.ids), taps[0].shape[-1] if taps else 1, device=self.ids.device)
        for drawn, gradient in zip(ids, gradients, strict=False):
            own = torch.isin(drawn, self.ids)
            by_token.index_add_(0, torch.searchsorted(self.ids, drawn[own]), gradient.flatten(0, -2)[own])
        by_weight = torch.cat([by_token.new_zeros(1), *gradients[len(taps) :]])
        return _Outcome(loss.item(), by_token, by_weight)

    def _output_layer_frozen(self) -> AbstractContextManager[None]:
        """A fused loss makes that weight's gradient even where it is not asked for."""
        weight = getattr(unwrap_model(self.model).get_output_embeddings(), "weight", None)
        is_spare = type(weight) is nn.Parameter and all(compared is not weight for compared in self._weights)
        return patch_attr(weight, requires_grad=False) if is_spare else nullcontext()

    def _loss_differs(self, found: float, expected: float) -> bool:
        if self.pairs:
            return loss_differs(found, expected, PAIR_LOSS.of(self.precise), least=1)
        return loss_differs(found, expected, TOKEN_LOSS.of(self.precise), least=0.1)

    def _gradient_differs(self, found: _Outcome, expected: _Outcome) -> bool:
        compared = [(found.by_token, expected.by_token), (found.by_weight, expected.by_weight)]
        sound = [(a, b) for a, b in compared if a is not None and b is not None and b.isfinite().all()]
        if self.precise:
            return not all((a - b).norm() <= GRADIENT.float32 * b.norm() + 1e-6 for a, b in sound)
        return any(not a.isfinite().all() or (a.ndim == 2 and _most_tokens_differ(a, b)) for a, b in sound)


def _most_tokens_differ(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """In low precision a token now and then gets another expert, so the typical token decides.

    Rounding also moves the slope of a pair's loss, which scales all of its gradient. So size and direction count apart.
    """
    reached = (expected != 0).any(-1)
    if not reached.any():
        return False
    found, expected = found[reached], expected[reached]
    size = float((found.norm(dim=-1) / expected.norm(dim=-1)).median())
    found, expected = (nn.functional.normalize(gradient, eps=1e-30) for gradient in (found, expected))
    has_turned = (found - expected).norm(dim=-1).median() > GRADIENT.low_precision
    return bool(has_turned) or not 1 / GRADIENT_SIZE < size < GRADIENT_SIZE


def _smallest(weights: Iterable[Any]) -> list[nn.Parameter]:
    chosen, size = [], 0
    trained = (weight for weight in weights if weight.requires_grad and type(weight) is nn.Parameter)
    for weight in sorted(trained, key=torch.numel):
        size += weight.numel()
        if size <= _COMPARED_WEIGHTS:
            chosen.append(weight)
    return chosen
