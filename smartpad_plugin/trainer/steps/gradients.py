"""Keeps the gradient that a step starts with, so that a retry can go back to it."""

from torch import Tensor, nn

# A larger one would take too long to copy, and too much of the host's RAM.
_MOST_BYTES = 1 << 30


class EarlierGradients:
    """There are some if a stream has ended within the step before, or if a callback has run a backward pass."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._copies: dict[nn.Parameter, tuple[Tensor, Tensor]] = {}

    def keep(self) -> bool:
        """Copy them to the CPU. Return whether that could be done."""
        found = {weight: weight.grad for weight in self._model.parameters() if weight.grad is not None}
        if sum(gradient.numel() * gradient.itemsize for gradient in found.values()) > _MOST_BYTES:
            return False
        self._copies = {weight: (gradient, gradient.to("cpu", copy=True)) for weight, gradient in found.items()}
        return True

    def restore(self) -> None:
        """Into the same tensors, which may be views of a buffer that other code reads."""
        self._model.zero_grad()
        for weight, (gradient, values) in self._copies.items():
            weight.grad = gradient.copy_(values)
