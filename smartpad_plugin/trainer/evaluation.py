"""Computes the evaluation loss in passes. Predictions keep the host's rows."""

from collections.abc import Callable
from typing import Any

from ..data.packing.datasets import gives_packs
from . import bridge
from .attachment import Attachment
from .batcher import Batcher, Batchers


class Evaluation:
    def __init__(self, attachment: Attachment, batchers: Batchers) -> None:
        self._attachment = attachment
        self._trainer = attachment.trainer
        self._batchers = batchers
        self._labels: Any = None
        """The denominator of the batch that a running pass was made of."""

    def step(
        self, original: Callable[..., Any], model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kw: Any
    ) -> Any:
        batcher = self._batcher(model, inputs, prediction_loss_only)
        if batcher is None:
            return original(model, inputs, prediction_loss_only, *args, **kw)
        count = bridge.count_labels(self._trainer, [inputs])
        if (only := batcher.in_place(inputs, count)) is None:
            return original(model, inputs, prediction_loss_only, *args, **kw)
        self._labels = count
        try:
            with batcher.running(only) as flat:
                return original(model, flat, prediction_loss_only, *args, **kw)
        finally:
            self._labels = None

    def keep_denominator(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Some versions of the trainer count a label on a sample's first token, which a flat row has to drop."""
        if self._labels is not None and kwargs.get("num_items_in_batch") is not None:
            kwargs["num_items_in_batch"] = self._labels
        return original(*args, **kwargs)

    def _batcher(self, model: Any, batch: Any, loss_only: bool) -> Batcher | None:
        packing = self._attachment.plan.packing
        if packing and packing.evaluation:
            packed = packing.isolated and gives_packs(self._trainer.callback_handler.eval_dataloader)
            return self._batchers.for_packs(model) if packed else None
        return self._batchers.for_rows(model, [batch]) if loss_only else None
