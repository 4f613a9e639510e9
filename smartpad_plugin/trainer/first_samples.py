"""What smartpad may know of a trainer's collator and data before a loader exists."""

from typing import Any

from ..data.lengths import is_indexed
from ..data.randomness import same_random_state
from ..patching import comes_from
from ..private.of_trainers import dropping_unused_columns
from ..protocols import Trainer

_TRIED_SAMPLES = 16


def unknown_collator(collator: Any, host: str) -> str | None:
    """Why it may do anything with padding and with its tokenizer. A subclass of a known one may, too."""
    if comes_from(collator, ("transformers", "trl", "smartpad_plugin", host)) and not getattr(collator, "mlm", False):
        return None
    return f"the collator {getattr(collator, '__name__', type(collator).__name__)} is not one that smartpad knows"


def first_samples(trainer: Trainer) -> list[Any]:
    """As the collator would get them. A stream has none, since it may not start again."""
    data = getattr(trainer, "train_dataset", None)
    if data is None or not is_indexed(data):
        return []
    with same_random_state():
        samples = [data[index] for index in range(min(len(data), _TRIED_SAMPLES))]
    return dropping_unused_columns(trainer, list)(samples)
