"""The values that plugins return from their hooks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, get_args

from .errors import PluginError

ATTENTION = frozenset({"full_attention", "sliding_attention", "attention"})
Scope = Literal["sequence", "tokens_per_rank", "minimum"]


@dataclass(frozen=True)
class Constraint:
    """One demand on the padded length.

    Args:
        multiple: The number that the rule asks for.
        reason: The rule's name, as the subject of a sentence: "TorchAO FP8".
        applies_to: `sequence` for the whole padded length; `tokens_per_rank` for the part that each rank gets
            under sequence parallelism; `minimum` to ask that the chosen multiple be at least this large.
        hard: Whether the run fails without it. A soft rule only costs speed.
        consequence: What happens when the rule is broken, for the warning.
    """

    multiple: int
    reason: str
    applies_to: Scope = "sequence"
    hard: bool = True
    consequence: str = ""

    def __post_init__(self) -> None:
        if type(self.multiple) is not int or self.multiple < 1:
            problem = f"`multiple` must be a positive integer, not {self.multiple!r}"
        elif self.applies_to not in get_args(Scope):
            problem = f"`applies_to` must be one of {', '.join(get_args(Scope))}, not {self.applies_to!r}"
        elif self.applies_to == "minimum" and self.hard:
            problem = "a `minimum` gives way at the length limit, so it needs `hard=False`"
        else:
            return
        raise PluginError(f"in the constraint {self.reason!r}, {problem}.")

    def on_sequence(self, shards: int) -> int:
        """The multiple that this asks of the whole sequence. The last batch may have a single row."""
        return self.multiple * shards if self.applies_to == "tokens_per_rank" else self.multiple


@dataclass(frozen=True)
class Loss:
    """What a trainer's loss is made of. One that has a `unit` ignores padded positions.

    Args:
        unit: `token` for the model's own next-token loss; `pair` for a mean over preference pairs, whose batches
            hold all chosen rows and then all rejected ones; None if the loss is not known to be either.
        caveat: Why samples must stay in their micro-batch, or why `unit` is None.
        reads_logits: False vouches that the trainer hands the labels to the model, and takes nothing from its output
            but the loss. smartpad may then compute that loss itself, with a weight for each label and in chunks.
        masks_padding: True vouches that a loss without a `unit` ignores padded positions too. Soft rules may
            then pad, and the padding is removed within each call of the model.
        reads: What a loss over pairs needs of each row. `answer` vouches that it reads the output only where a label
            follows, and `end` only at the last token. The trainer then gets the rows without their start.
        by_function: True vouches that the trainer's `compute_loss_func` or label smoother takes the place of the
            model's loss, and is a sum over the labelled tokens, each from its own logits. It is divided by
            `num_items_in_batch` where it gets that, and by its own labels otherwise.
        known_within: Like `masks_padding`, but only for what happens within `compute_loss`. Batches are not padded.
    """

    unit: Literal["token", "pair"] | None
    caveat: str | None = None
    reads_logits: bool = True
    masks_padding: bool = False
    reads: Literal["row", "answer", "end"] = "row"
    by_function: bool = False
    known_within: bool = False


@dataclass(frozen=True)
class Medium:
    """One kind of input that goes through a tower, whose output takes the place of tokens.

    Args:
        name: `image`, `video` or `audio`. The backbone's `get_<name>_features` takes the fields by their names.
        token: The id that stands for it in a row.
        fields: The inputs that describe it. Each has a line for every item, or for every patch.
        patches_per_token: How many positions the tower computes for one such token.
        tokens: Gets those of the fields that a batch has, and returns how many tokens each item stands for. Without
            it, or where it returns None, all items are equally long.
        moves: False leaves every micro-batch that holds this kind as the host made it.
    """

    name: str
    token: int
    fields: tuple[str, ...]
    patches_per_token: int = 1
    tokens: Callable[[Mapping[str, Any]], Any] | None = None
    moves: bool = True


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
            first and returns new ones. In a flat pass it gets the samples as padded rows. Its `nn.Linear` layers then
            get a start that samples share only once.
        attends: False for a model that has no attention and takes no positions.
        media: The kinds of input that go through a tower, in the order in which the model runs their towers.
        positions: For a model whose positions have several axes. It gets a padded batch, and returns the positions
            that the model would work out for it as [axes, rows, tokens], or None for those of plain text.
        both_ways: Whether the tokens of an image attend to each other in both directions. Each sample then gets its
            part of the model's own mask, and samples with images share no start.
        known_forward: True vouches for a `forward` or `loss_function` from outside the packages that smartpad knows:
            it treats each row by itself, and its loss is the plain one over the next tokens.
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
    known_forward: bool = False

    @property
    def has_state(self) -> bool:
        """Whether some layers carry a state along the sequence, which smartpad restarts at each sample."""
        return bool(self.boundaries or self.mixers)
