"""What smartpad needs to know of a model family. The answer to `smartpad_model_support`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

ATTENTION = frozenset({"full_attention", "sliding_attention", "attention"})


@dataclass(frozen=True)
class ModelSupport:
    """The defaults describe a decoder like Llama. The probe checks every answer on the model itself.

    Args:
        layer_types: The entries of the config's `layer_types` that can keep the samples of one row apart.
        boundaries: For layers that take boundaries in a way of their own. It gets the model and the lengths of the
            sequences in a flat row, and returns a context manager inside which those layers restart at each.
        token_fields: Inputs besides the ids and labels that hold one integer for each token. They move with their
            sample, and are 0 at padding.
        logit_scale: What the model multiplies its output layer's result by.
        logit_cap: If given, the scaled logits then become `logit_cap * tanh(logits / logit_cap)`.
        mixers: How the class names of its causal recurrent or convolutional modules end. Each takes the hidden states
            first and returns new ones. In a flat pass it gets the samples as padded rows.
        attends: False for a model that has no attention and takes no positions.
        media_tokens: The ids that stand for an image or a video. Batches in which no real token is one of them are
            laid out as plain text.
        image_fields: The inputs that describe images, which the backbone's `get_image_features` takes by name.
    """

    layer_types: frozenset[str] = ATTENTION
    boundaries: Callable[[Any, Sequence[int]], AbstractContextManager[Any]] | None = None
    token_fields: tuple[str, ...] = ()
    logit_scale: float = 1.0
    logit_cap: float | None = None
    mixers: tuple[str, ...] = ()
    attends: bool = True
    media_tokens: tuple[int, ...] = ()
    image_fields: tuple[str, ...] = ()

    @property
    def has_state(self) -> bool:
        """Whether some layers carry a state along the sequence, which smartpad restarts at each sample."""
        return bool(self.boundaries or self.mixers)


SupportOf = Callable[[Any], ModelSupport]
