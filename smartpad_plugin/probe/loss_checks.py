"""Checks that a loss reads no padded position, which is all that removing the padding within a call needs of it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from math import isfinite
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from ..data.randomness import same_random_state
from ..device.copies import to_cpu
from ..errors import ConfigError
from ..models.calls import Calls
from ..patching import Method, wrap_method
from ..private.of_torch import after_backward
from .tolerances import GRADIENT_BY_PADDING, LOSS_BY_PADDING, LOSS_OF_LOGITS, Tolerance, loss_differs

_SCALES = (0.05, 4.0)
"""Of the noise that fills the padding. A rank among all positions, such as a quantile, needs one on either side."""


def reads_padding(how: str) -> ConfigError:
    return ConfigError(
        f"the loss reads padded positions, so removing the padding would change the training: {how}. No step was "
        "taken with it. Mask those positions in the loss, or set `smartpad.batching: host`."
    )


class GradientWatch:
    """Notes a gradient at any padded position, without waiting for the device. A loss scaler's overflow is none."""

    def __init__(self) -> None:
        self.findings: list[torch.Tensor] = []

    def tap(self, ends_step: bool, rows: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        """A backward pass that `ends_step` stops at its end, since DeepSpeed steps its optimizer right after it."""

        def note(gradient: torch.Tensor) -> None:
            self.findings.append(((gradient != 0) & gradient.isfinite()).any(-1).logical_and_(~real).any())
            if ends_step:
                after_backward(self.wait_and_check)

        if rows.requires_grad:
            rows.register_hook(note)
        return rows

    def wait_and_check(self) -> None:
        self.check(to_cpu(self.findings))

    def check(self, findings: Sequence[torch.Tensor]) -> None:
        """`findings` are its own, on the CPU."""
        self.findings = []
        if any(findings):
            raise reads_padding("it has a gradient there")


@dataclass
class PaddingInvarianceCheck:
    """Runs one micro-batch through `loss_of` with different fills of its padding."""

    calls: Calls
    loss_of: Callable[[], torch.Tensor]
    device: torch.device
    precise: bool
    backward: bool
    repeats: bool = True
    """Whether the same fill gives the same loss. Otherwise nothing can be told."""
    found: str | None = None
    """What `check` has returned, as opposed to an error in it."""
    _gradients: list[torch.Tensor] = field(default_factory=list)
    _outputs: list[torch.Tensor] = field(default_factory=list)
    _loss: float = 0.0

    def check(self) -> str | None:
        """Every rank makes the same calls, whatever it finds."""
        self._loss, self._gradients = self._run(self._keep, self.backward)
        again, *others = (
            self._change(*self._run(partial(self._again, scale), self.backward)) for scale in (None, *_SCALES)
        )
        self.repeats = not again
        self.found = next(filter(None, others), None) if self.repeats else None
        return self.found

    def _change(self, loss: float, gradients: list[torch.Tensor]) -> str | None:
        if isfinite(loss) and self._differs(loss, LOSS_BY_PADDING):  # A masked infinity makes NaN, and shows nothing.
            return "in the probe, it changed with what the padding holds"
        tolerance, pairs = GRADIENT_BY_PADDING.of(self.precise), zip(self._gradients, gradients, strict=True)
        changed = any((one - other).norm() > tolerance * one.norm() for one, other in pairs)
        return "in the probe, its gradient changed with what the padding holds" if changed else None

    def check_skipping(self, skipping: AbstractContextManager[Any]) -> str | None:
        """After `check`."""
        with skipping:
            loss, _ = self._run(partial(self._again, None), False)
        return "in the probe, reading fewer positions changed the loss" if self._differs(loss, LOSS_OF_LOGITS) else None

    def _keep(self, rows: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        self._outputs.append(rows.detach())
        return rows.detach()

    def _again(self, scale: float | None, _: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        self._outputs.append(rows := self._outputs.pop(0))
        if scale is None or not rows.is_floating_point():
            return rows
        noise = torch.randn(rows.shape, generator=torch.Generator(rows.device).manual_seed(0), device=rows.device)
        return rows.where(real[..., None], (noise * scale * rows.float().std()).to(rows.dtype))

    def _run(self, fill: Callable[..., torch.Tensor], backward: bool) -> tuple[float, list[torch.Tensor]]:
        """The loss, and its gradient for what the layers gave."""
        leaves: list[torch.Tensor] = []

        def tap(rows: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
            filled = fill(rows, real).detach()
            if backward and torch.is_grad_enabled() and filled.is_floating_point():
                leaves.append(filled.requires_grad_())
            return filled.clone()

        with ExitStack() as stack:
            for setup in self.calls.setups:
                (model,) = setup.supports
                stack.enter_context(wrap_method(model.base_model, "forward", _saving_nothing))
            stack.enter_context(self.calls.stepping())
            stack.enter_context(self.calls.active(tap, is_probe=True))
            stack.enter_context(same_random_state(self.device))
            with torch.set_grad_enabled(backward):
                loss = self.loss_of()
            found = torch.autograd.grad(loss, leaves, materialize_grads=True) if leaves and loss.requires_grad else ()
        return float(loss.detach()), [gradient.float() for gradient in found]

    def _differs(self, loss: float, tolerance: Tolerance) -> bool:
        return isfinite(self._loss) and loss_differs(loss, self._loss, tolerance.of(self.precise), least=0.1)


def _saving_nothing(forward: Method, *args: Any, **kwargs: Any) -> Any:
    """No gradient goes into the layers. Turning gradients off would change what a model does with its cache."""
    with saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
        return forward(*args, **kwargs)
