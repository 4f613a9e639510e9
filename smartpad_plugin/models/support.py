"""What smartpad needs to know of a model family. The answer to `smartpad_model_support`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ModelSupport:
    """The defaults describe a decoder like Llama. The probe checks every answer on the model itself.

    Args:
        layer_types: The entries of the config's `layer_types` that can keep the samples of one row apart.
        boundaries: For layers other than attention. It gets the model and the lengths of the sequences in a flat
            row, and returns a context manager inside which those layers restart at each sequence.
        token_fields: Inputs besides the ids and labels that hold one integer for each token. They move with their
            sample, and are 0 at padding.
        logit_scale: What the model multiplies its output layer's result by.
        logit_cap: If given, the scaled logits then become `logit_cap * tanh(logits / logit_cap)`.
    """

    layer_types: frozenset[str] = frozenset({"full_attention", "sliding_attention", "attention"})
    boundaries: Callable[[Any, Sequence[int]], AbstractContextManager[Any]] | None = None
    token_fields: tuple[str, ...] = ()
    logit_scale: float = 1.0
    logit_cap: float | None = None


SupportOf = Callable[[Any], ModelSupport]
