"""Finds what a trainer's models can have fused, and has each training pass run with that."""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext

from ...models.fused.ops import FusedOps
from ...models.parts import models_of
from ...private.of_torch import has_fused_rms_norm
from ...probe.norm_checks import check_norms
from ..attachment import Attachment


class Fusing:
    def __init__(self, attachment: Attachment) -> None:
        self._attachment, self._trainer = attachment, attachment.trainer
        self._ops: FusedOps | None = None
        self._found_for: Hashable = None

    def review(self) -> None:
        """At the start of a step. Collective if the rules have been applied anew since the last."""
        attachment = self._attachment
        if self._found_for is not attachment.allowed:
            self._found_for, self._ops = attachment.allowed, self._find() if attachment.allowed.uses("fuse") else None

    def _find(self) -> FusedOps:
        trainer, device = self._trainer, self._trainer.args.device
        models = models_of(trainer, trainer.model)
        ops = FusedOps(models, norms=has_fused_rms_norm(device))
        if reason := self._attachment.probe().agreed(check_norms, ops.norms, device):
            self._attachment.run.log.info(f"the norms stay the model's own: {reason}")
            return FusedOps(models, norms=False)
        return ops

    def training(self) -> AbstractContextManager[None]:
        """Around a `training_step`."""
        return self._ops.active() if self._ops and (self._ops.adapters or self._ops.norms) else nullcontext()
