"""Where the micro-batches stay the host's, removes the padding within each call of the model that a loss makes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from ...device.ranks import all_reduce_max
from ...inspection.info import offloads
from ...inspection.loss import loss_methods
from ...models.calls import Calls
from ...models.loss.output_layer import fused_on_labelled
from ...models.parts import unwrap_model
from ...origins import is_unrecognised, overrides
from ...passes.build import targets_of
from ...passes.within_call import LEAST_SAVING, labels_follow_padding
from ...patching import Method, wrap_method
from ...planning.step_rules import UNVOUCHED
from ...planning.strategy import Feature, Strategy
from ...private.of_trainers import SCORE_ROWS
from ...probe.loss_checks import GradientWatch, PaddingInvarianceCheck, reads_padding
from ...samples.fetch import fetch
from .. import bridge
from ..attachment import Attachment
from .pass_builder import HostBatches

_HAS_STATE = (
    "the loss gave two results for one micro-batch, so it has a state, which the probe's calls have moved on. Only its "
    "gradient is checked for padding. `smartpad.batching: host` leaves such a loss alone."
)


class WithinCalls(HostBatches):
    """Its strategy may still narrow, since the loss can be tried only on a real micro-batch."""

    def __init__(self, attachment: Attachment, strategy: Strategy, calls: Calls) -> None:
        super().__init__(attachment, strategy)
        self._trainer, self.calls, self.watch = attachment.trainer, calls, GradientWatch()
        self._ignores_padding = self._skips = False
        """What the probe has seen of the loss. It can tell the first only from a micro-batch that has padding."""
        self.calls.met_padding = True

    @contextmanager
    def training(self, is_first: bool) -> Iterator[bridge.AroundLoss]:
        """Around a `training_step`. Collective for a step's first, until the probe has met padding."""
        needs_check = is_first and not self._ignores_padding

        def around_loss(call: bridge.LossCall) -> AbstractContextManager[None]:
            nonlocal needs_check
            (fetched,), findings = fetch([call.inputs], self.watch.findings)
            self.watch.check(findings)
            if needs_check:
                needs_check = False
                self._check(call.model, partial(bridge.prepared_loss_of, self._trainer, call), fetched)
            self.calls.micro_batch = fetched
            returns_outputs = call.kwargs.get("return_outputs") or (call.args and call.args[0] is True)
            return nullcontext() if returns_outputs else self._active(fetched)

        def score(original: Method, *args: Any, **kwargs: Any) -> Any:
            with nullcontext() if self.calls.is_active else self._active(None):
                return original(*args, **kwargs)

        with self.calls.stepping(), ExitStack() as stack:
            if hasattr(self._trainer, SCORE_ROWS) and self.attachment.info.loss.masks_padding:
                stack.enter_context(wrap_method(self._trainer, SCORE_ROWS, score))
            yield around_loss

    @contextmanager
    def evaluating(self, inputs: Any) -> Iterator[None]:
        """Around a `prediction_step` that takes only the loss."""
        with self.calls.stepping(), self._active(fetch([inputs])[0][0]):
            yield

    @contextmanager
    def _active(self, inputs: Any) -> Iterator[None]:
        """`inputs` have been fetched to the CPU."""
        with ExitStack() as stack:
            if self.strategy.uses("call"):
                if is_odd := labels_follow_padding(inputs):
                    self.attachment.run.log.info(
                        "some micro-batches keep their padding, since a label is on it or follows it"
                    )
                tap = partial(self.watch.tap, self._trainer.accelerator.sync_gradients)
                stack.enter_context(self.calls.active(tap, self._ignores_padding and not is_odd))
                stack.enter_context(self._skipping(inputs) if self._skips else nullcontext())
            yield

    def _skipping(self, inputs: Any) -> AbstractContextManager[Any]:
        labels = inputs.get("labels") if isinstance(inputs, Mapping) and "shift_labels" not in inputs else None
        if labels is None or labels.shape != getattr(inputs.get("input_ids"), "shape", None):
            return nullcontext()
        targets = targets_of(labels, self.calls.layout.rounding.kernel_multiple).to(self._trainer.args.device)
        return fused_on_labelled(unwrap_model(self._trainer.model), targets)

    def _check(self, model: nn.Module, loss_of: Callable[[Any], torch.Tensor], inputs: Any) -> None:
        """Collective."""
        calls, device, probe = self.calls, self._trainer.args.device, self.attachment.probe(training=True)
        wanted, odd = all_reduce_max(
            device, [calls.met_padding and self.strategy.uses("call"), labels_follow_padding(inputs)]
        )
        if odd or not wanted:
            return None
        calls.met_padding, backward = False, probe.compares_gradients and not offloads(self._trainer)
        with probe.running(model) as runnable:
            invariance = PaddingInvarianceCheck(
                calls, partial(loss_of, runnable), device, probe.is_precise(model), backward
            )
            if reason := probe.agreed(invariance.check):
                (is_finding,) = all_reduce_max(device, [invariance.found is not None])
                if is_finding and self._is_vouched_for():
                    raise reads_padding(reason)
                return self._decline(f"the loss reads padding: {reason}" if is_finding else reason, "call")
            if not invariance.repeats:
                self.attachment.run.log.from_any_rank(_HAS_STATE)
            if self.strategy.uses("skip") and not self._skips:
                self._decline(probe.agreed(invariance.check_skipping, self._skipping(inputs)), "skip")
        self._ignores_padding = bool(all_reduce_max(device, [calls.met_padding])[0])
        self._skips = self.strategy.uses("skip")
        return None

    def _is_vouched_for(self) -> bool:
        """Whether the user has asked for this, by a setting or a plugin."""
        trainer = self._trainer
        unrecognised = any(overrides(trainer, name) for name in loss_methods(type(trainer)))
        return (
            self.strategy.settings.batching == "flatten" or unrecognised or is_unrecognised(trainer.compute_loss_func)
        )

    def _decline(self, reason: str | None, feature: Feature) -> None:
        if reason:
            self.strategy = self.strategy.without(reason, feature).checked()
            self.attachment.adopt(self.strategy)


def tell_saving(attachment: Attachment, batches: list[Any]) -> None:
    """What a loss that smartpad does not know would gain if the user vouched for it."""
    masks: list[Any] = [batch.get("attention_mask") for batch in batches if isinstance(batch, Mapping)]
    masks = [mask for mask in masks if getattr(mask, "ndim", 0) == 2]
    if masks and attachment.strategy.ruled_out.get("call") == UNVOUCHED:
        share = 1 - sum(int(mask.count_nonzero()) for mask in masks) / sum(mask.numel() for mask in masks)
        if share > LEAST_SAVING:
            attachment.run.log.info(
                f"{share:.0%} of the first step's positions are padding. If your loss reads none of them, "
                "`smartpad.batching: flatten` keeps them from the layers, and checks that."
            )
