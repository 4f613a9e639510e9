"""What smartpad needs to know of a model family. The answer to `smartpad_model_support`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from ..step.medium import Medium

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
        media: The kinds of input that go through a tower, in the order in which the model runs their towers.
        positions: For a model whose positions have several axes. It gets a padded batch, and returns the positions
            that the model would work out for it as [axes, rows, tokens], or None for those of plain text.
        both_ways: Whether the tokens of an image attend to each other in both directions. Each sample then gets its
            part of the model's own mask, and samples with images share no start.
    """

    layer_types: frozenset[str] = ATTENTION
    boundaries: Callable[[Any, Sequence[int]], AbstractContextManager[Any]] | None = None
    token_fields: tuple[str, ...] = ()
    logit_scale: float = 1.0
    logit_cap: float | None = None
    mixers: tuple[str, ...] = ()
    attends: bool = True
    media: tuple[Medium, ...] = ()
    positions: Callable[[Mapping[str, Any]], Any] | None = None
    both_ways: bool = False

    @property
    def has_state(self) -> bool:
        """Whether some layers carry a state along the sequence, which smartpad restarts at each sample."""
        return bool(self.boundaries or self.mixers)


SupportOf = Callable[[Any], ModelSupport]
