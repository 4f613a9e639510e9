"""Shows that the fused operators have acted, and how far a run's first gradient is from another's."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from transformers import TrainerCallback

from smartpad_plugin.models.fused import lora, norms
from smartpad_plugin.models.saving import layers

from .watch import in_probe


@contextmanager
def counting_fused() -> Iterator[Counter[str]]:
    """Counts LoRA's `products` by smartpad, the times that it only dropped the `cast`, `norms` and `checkpoints`."""
    counts = Counter[str]()

    def counting(name: str, module: Any, function: str) -> Any:
        original = getattr(module, function)

        def call(*args: Any, **kwargs: Any) -> Any:
            counts.update([] if in_probe() else [name])
            return original(*args, **kwargs)

        return mock.patch.object(module, function, call)

    with (
        counting("products", lora, "_bias"),
        counting("cast", lora, "shadow_attr"),
        counting("norms", norms, "rms_norm"),
        counting("checkpoints", layers, "_without_reentry"),
    ):
        yield counts


class FirstGradient(TrainerCallback):
    """Of all weights that train, without a loss scaler's factor."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self.value = trainer, torch.zeros(0)
        trainer.add_callback(self)

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if not len(self.value):
            weights = [weight for weight in self._trainer.model.parameters() if weight.requires_grad]
            self.value = torch.cat([weight.grad.flatten().float().cpu() for weight in weights])


def distance(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found - exact).norm() / exact.norm())
