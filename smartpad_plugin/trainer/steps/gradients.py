"""Keeps the gradient that a step starts with, so that a retry can go back to it."""

from typing import Any

# A larger one would take too long to copy, and too much of the host's RAM.
_MOST_BYTES = 1 << 30


class EarlierGradients:
    """There are some if a stream has ended within the step before, or if a callback has run a backward pass."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._copies: dict[Any, Any] = {}

    def keep(self) -> bool:
        """Copy them to the CPU. Return whether that could be done."""
        weights = [weight for weight in self._model.parameters() if weight.grad is not None]
        if sum(weight.grad.numel() * weight.grad.itemsize for weight in weights) > _MOST_BYTES:
            return False
        self._copies = {weight: (weight.grad, weight.grad.to("cpu", copy=True)) for weight in weights}
        return True

    def restore(self) -> None:
        """Into the same tensors, which may be views of a buffer that other code reads."""
        self._model.zero_grad()
        for weight, (gradient, values) in self._copies.items():
            weight.grad = gradient.copy_(values)
