"""Whether more or less padding could change what a run learns, as far as a rule can tell."""

from typing import Any

from ..hooktypes import Loss
from ..models.parts import pools, unwrap_model
from .rules import batch_effect, other_kind, padding_effect, uses_interface


def sees_padding(trainer: Any, models: list[Any], loss: Loss, longest: int | None) -> str | None:
    """Why the loss or a model may see padding. `longest` is the longest padded row of the run, if that is known."""
    if loss.unit is None and not loss.masks_padding:
        return loss.caveat or "the loss is not known"
    reasons = (other_kind(model) or batch_effect(model, longest) or _unknown(model, loss) for model in models)
    return padding_effect(trainer) or next(filter(None, reasons), None)


def _unknown(model: Any, loss: Loss) -> str | None:
    own = unwrap_model(model)
    # The class that FSDP2 makes for a model adds no `forward`.
    author = next(cls for cls in type(own).__mro__ if "forward" in vars(cls))
    if not author.__module__.startswith("transformers."):
        return f"{author.__name__} has a `forward` that transformers did not write"
    if pools(model) and loss.unit != "pair":
        return f"{type(own).__name__} predicts no next token, and may pool over padding"
    return None if uses_interface(model) else "the model does not use transformers' attention interface"
