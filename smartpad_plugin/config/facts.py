"""Host-neutral facts about a run."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from .hub import Hub
from .model import ModelShape
from .settings import Settings
from .trainer import Expected
from .tuning import Tuning


@dataclass(frozen=True)
class Fp8:
    """Low-precision training. `backend` is torchao, te or msamp; docs/rules.md lists the recipes."""

    backend: str
    recipe: str
    pads_inner_dim: bool = False


@dataclass(frozen=True)
class Sharding:
    """How many ranks share one sequence, and how."""

    ulysses: int = 1
    ring: int = 1
    balanced_ring: bool = True
    flex_attention: bool = False
    tensor_parallel: int = 1
    """The tensor-parallel size, where it also shards the sequence."""
    engine: Literal["deepspeed", "ringmaster", "none"] = "deepspeed"
    """Whose Ulysses runs. `none` is a host that has none, in which smartpad shards its own passes if it can."""

    @property
    def shards(self) -> int:
        return self.ulysses * self.ring * self.tensor_parallel

    @property
    def in_effect(self) -> bool:
        """Whether the host shards its batches."""
        return self.shards > 1 and self.engine != "none"


@dataclass(frozen=True)
class Tiling:
    """The host's setting `key` cuts each row into equal tiles, which go through an MLP in turn."""

    key: str
    count: int | None
    """None takes as few tiles as keep each within `tokens`."""
    tokens: int


class HostLayout(str, Enum):
    """A setting of the host's by which the user lays out the batches. Its value names it in a message."""

    PACKING = "`packing`"
    NEAT_PACKING = "`neat_packing`"
    SAMPLE_PACKING = "`sample_packing`"
    BATCH_FLATTENING = "`batch_flattening`"
    PADDING_FREE = "`padding_free`"
    FLATTENING_COLLATOR = "`DataCollatorWithFlattening`"
    BALANCE_LABELS = "`balance_labels`"
    SHIFT_ATTN = "`shift_attn`"
    PAD_TO_SEQUENCE_LEN = "`pad_to_sequence_len`"
    FIXED_LENGTH_COLLATOR = "the collator's `padding='max_length'`"

    @classmethod
    def of(cls, key: str) -> "HostLayout":
        return cls[key.upper()]

    def __str__(self) -> str:
        return self.value


FLATTENERS = (HostLayout.BATCH_FLATTENING, HostLayout.PADDING_FREE, HostLayout.FLATTENING_COLLATOR)
_PACKERS = (HostLayout.PACKING, HostLayout.NEAT_PACKING, HostLayout.SAMPLE_PACKING, *FLATTENERS)
_READABLE = (*_PACKERS, HostLayout.BALANCE_LABELS, HostLayout.PAD_TO_SEQUENCE_LEN)


@dataclass(frozen=True)
class RunFacts:
    host: str = "trainer"
    stage: str = "sft"
    model: ModelShape = field(default_factory=ModelShape)
    fp8: Fp8 | None = None
    sharding: Sharding = field(default_factory=Sharding)
    training: bool = True
    """Whether a backward pass runs."""
    micro_batch: int = 1
    accumulation: int = 1
    host_multiple: int = 1
    """What the host rounds to without smartpad."""
    max_length: int | None = None
    pad_to_max_length: bool = False
    host_layout: HostLayout | str | None = None
    """The host's setting, such as packing, that lays out the batches. Another host's adapter may give a string."""
    packs_attend: bool = False
    """Whether the user chose a packing of the host's in which samples attend to each other."""
    isolation_hint: str | None = None
    """Where the config shows that a pack's samples attend to each other: the host's setting that would stop that."""
    own_order: str | None = None
    """The host's setting, such as length grouping, by which the user orders the samples."""
    batch_effect: str | None = None
    """The host's setting, such as NEFTune, that makes the loss depend on the layout."""
    compiled: bool = False
    scores_by_position: bool = False
    """Whether a reward model finds a sample's end by counting its tokens."""
    wants_predictions: bool = False
    tokenizer: str | None = None
    special_tokens: tuple[tuple[str, str], ...] = ()
    """Those that the config sets over the tokenizer's own, such as `("pad_token", "<pad>")`."""
    world_size: int | None = None
    unsupported: str | None = None
    """The host's mode, such as a Megatron path, in which smartpad cannot work."""
    warnings: tuple[str, ...] = ()
    """What the reader of the config wants the user to know."""
    fixed_buffers: str | None = None
    """The host's setting, such as KTransformers, under which memory is set aside for one micro-batch."""
    hub: Hub = field(default_factory=Hub)
    tiling: Tiling | None = None
    expected: Expected = field(default_factory=Expected, repr=False, hash=False)
    """Only `smartpad plan` reads it."""
    gets_media: bool = False
    """Whether the host's collator has a processor, and so makes the inputs of a tower where the model has one."""
    zero_3: bool = False
    tuning: Tuning = field(default_factory=Tuning, repr=False)
    fixed_order: str | None = None
    """The host's setting, such as streaming, under which it does not shuffle the whole set."""

    def tiles(self, samples: int = 1, tokens: int = 0) -> int:
        """The most tiles of a row that holds this many samples, or this many tokens."""
        if self.tiling is None:
            return 1
        longest = max(samples * (self.max_length or 1), tokens)
        return self.tiling.count or -(-longest // (self.tiling.tokens * self.sharding.shards))

    def tiles_of_micro_batch(self, packed: bool) -> int:
        """Where a sample may be cut, the MLP gets all rows of a micro-batch as one."""
        rows = self.micro_batch * (1 if self.stage in ("sft", "pt") else 2)
        return self.tiles(rows if packed or self.host_packs or self.tiles() > 1 else 1)

    @property
    def ranks(self) -> int:
        """As many as are known to run."""
        return self.world_size or self.sharding.shards * self.tuning.zero.ranks

    @property
    def has_pairs(self) -> bool:
        return self.stage in ("dpo", "ipo", "orpo", "simpo", "rm")

    @property
    def makes_logits(self) -> bool:
        """A reward model of LLaMA-Factory's does too, beside its scores."""
        return self.stage != "rm" or self.scores_by_position

    @property
    def length_key(self) -> str:
        return {"llamafactory": "`cutoff_len`", "axolotl": "`sequence_len`"}.get(self.host, "the length limit")

    @property
    def uses_transformer_engine(self) -> bool:
        return self.fp8 is not None and self.fp8.backend == "te"

    @property
    def host_packs(self) -> bool:
        return self.host_layout in _PACKERS

    @property
    def stock_multiple(self) -> int:
        """What the host rounds a row to, also where it fills its rows to the length limit."""
        packs_rows = self.host == "llamafactory" and self.host_packs and self.stage == "sft"
        if self.max_length and (self.pad_to_max_length or packs_rows):
            return -(-self.max_length // self.host_multiple) * self.host_multiple
        return 1 if self.host_layout == HostLayout.BATCH_FLATTENING else self.host_multiple

    @property
    def keeps_layout(self) -> bool:
        """Whether `host_layout` says more than which samples a step holds."""
        return self.host_layout not in (None, *_READABLE)


@dataclass(frozen=True)
class RunConfig:
    """A host's config in smartpad's terms."""

    settings: Settings
    facts: RunFacts


def grouping_key(strategy: str | None, group_by_length: bool) -> str | None:
    """The `own_order` that a Trainer's arguments give. transformers 5 has a strategy where 4 had a flag."""
    if group_by_length:
        return "`group_by_length`"
    return None if strategy in (None, "random", "sequential") else f"`train_sampling_strategy: {strategy}`"
