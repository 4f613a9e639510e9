"""Triton's kernels cannot run on the simulated GPU. These stand in for those that training would meet by default."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import operators, runtime
from .values import is_large_float, on_host, tensors_in, write_zeros


def install() -> None:
    if find_spec("fla"):  # It is then found but empty, so transformers uses its own code.
        sys.modules["fla"] = module_from_spec(ModuleSpec("fla", None))
    # TRL's fused log-probabilities keep their wrapper. An older TRL must not be imported before its host.
    if (trl := find_spec("trl")) and Path(str(trl.origin)).with_name("kernels").exists():
        code: Any = import_module("trl.kernels.logprob_entropy")
        code._forward_kernel, code._backward_kernel = _Kernel(_log_probabilities, 4), _Kernel(_their_gradient, 1)


@dataclass
class _Kernel:
    """`compute` returns the values of the last `outputs` tensors among the kernel's arguments."""

    compute: Callable[..., list[Tensor]]
    outputs: int

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return self._launch

    def _launch(self, *args: Any, **options: Any) -> None:
        tensors = tensors_in(args)
        inputs, results = tensors[: -self.outputs], tensors[-self.outputs :]
        for observe in operators.observers:
            observe(self.compute.__name__, {}, inputs, results)
        if runtime.state().without_values and is_large_float(inputs[0]):
            write_zeros(self.compute.__name__, results)
            return
        logits, index, mask, *others = map(on_host, inputs)
        mask = mask != 0 if options["HAS_MASK"] else torch.ones_like(index, dtype=torch.bool)
        values = self.compute(logits.float() / options["TEMPERATURE"], index.where(mask, 0), *others, **options)
        for result, value in zip(results, values, strict=True):
            on_host(result).copy_(value.where(mask if value.shape == mask.shape else mask[..., None], 0))


def _log_probabilities(logits: Tensor, index: Tensor, **_: Any) -> list[Tensor]:
    total, mean = logits.logsumexp(-1), (logits.softmax(-1) * logits).sum(-1)
    return [logits.gather(-1, index[..., None])[..., 0] - total, total - mean, total, mean]


def _their_gradient(
    logits: Tensor, index: Tensor, total: Tensor, mean: Tensor, to_own: Tensor, to_entropy: Tensor, **options: Any
) -> list[Tensor]:
    chances, is_own = logits.softmax(-1), torch.arange(logits.shape[-1]) == index[..., None]
    gradient = options["HAS_LOGPROB_GRAD"] * to_own[..., None] * (is_own.float() - chances)
    gradient += options["HAS_ENTROPY_GRAD"] * to_entropy[..., None] * chances * (mean[..., None] - logits)
    return [gradient / options["TEMPERATURE"]]
