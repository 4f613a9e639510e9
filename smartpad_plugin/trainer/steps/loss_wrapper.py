"""The one wrapper around a trainer's `compute_loss`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from torch import nn

from ...patching import Method, wrap_method
from ...protocols import Trainer
from ..bridge import AroundLoss, LossCall


def wrap_loss(
    trainer: Trainer, blocks: Sequence[AroundLoss | None] = (), scale: float = 1, count: Any = None
) -> AbstractContextManager[None]:
    """Compute the loss within `blocks`, outermost first, and multiply it by `scale`.

    `count` takes the place of any count of labels that the loss is divided by.
    """

    def compute(original: Method, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if count is not None and kwargs.get("num_items_in_batch") is not None:
            kwargs["num_items_in_batch"] = count
        with ExitStack() as stack:
            for block in filter(None, blocks):
                stack.enter_context(block(LossCall(model, inputs, args, kwargs)))
            result = original(model, inputs, *args, **kwargs)
        if scale == 1:
            return result
        return (result[0] * scale, *result[1:]) if isinstance(result, tuple) else result * scale

    is_needed = any(blocks) or scale != 1 or count is not None
    return wrap_method(trainer, "compute_loss", compute) if is_needed else nullcontext()
