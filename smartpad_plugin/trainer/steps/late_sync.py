"""Lets a DDP rank run its passes without a collective, so that it can run them again by itself."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...patching import patch_attr, shadow_attr
from ...private.of_torch import replacing_ddp_forward

# Larger gradients take long enough to send that a routine step should overlap it with its last backward pass.
WORTH_OVERLAPPING = 1 << 28


def without_collectives(model: nn.Module) -> AbstractContextManager[None]:
    """For a `training_step` under `no_sync` that other ranks may not make.

    DDP sends its buffers and rebuilds its buckets in whichever forward call comes next. The other ranks would meet
    that with one of smartpad's collectives, so it is left to a call that all of them make.
    """
    is_alone = isinstance(model, DistributedDataParallel) and not model.require_backward_grad_sync
    return shadow_attr(model, forward=model.module) if is_alone else nullcontext()


class LateSync:
    def __init__(self, model: DistributedDataParallel) -> None:
        self._model, self._syncs = model, model.require_backward_grad_sync
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.has_begun = False
        """Whether other ranks may be waiting for this one."""

    @property
    def is_worth_overlapping(self) -> bool:
        return sum(weight.nbytes for weight in self._weights) > WORTH_OVERLAPPING

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """The gradients are synced after the block, unless a pass within it was `syncing`."""
        model = self._model
        model.require_forward_param_sync = False
        with model.no_sync():
            yield
        if self.has_begun:
            return
        # A loss of zero takes what has accumulated through DDP's own buckets and hooks.
        used = [weight for weight in self._weights if weight.grad is not None or not model.find_unused_parameters]

        def zero_loss(*_: Any) -> torch.Tensor:
            return cast(torch.Tensor, 0 * sum(weight.sum().float() for weight in used))

        with self.syncing(), replacing_ddp_forward(model, zero_loss):
            model.forward(torch.zeros(())).backward()

    @contextmanager
    def syncing(self) -> Iterator[None]:
        """DDP also sends its buffers in this forward call, and not in the step's first, which might be run again."""
        self.has_begun = self._model.require_forward_param_sync = True
        with patch_attr(self._model, require_backward_grad_sync=self._syncs):
            yield
