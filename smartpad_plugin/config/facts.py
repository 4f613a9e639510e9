"""Host-neutral facts about a run."""

from dataclasses import dataclass, field

from .model import ModelShape
from .settings import Settings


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

    @property
    def shards(self) -> int:
        return self.ulysses * self.ring * self.tensor_parallel


@dataclass(frozen=True)
class RunFacts:
    host: str = "trainer"
    stage: str = "sft"
    model: ModelShape = field(default_factory=ModelShape)
    fp8: Fp8 | None = None
    sharding: Sharding = field(default_factory=Sharding)
    training: bool = True
    """Whether a backward pass runs."""
    max_length: int | None = None
    pad_to_max_length: bool = False
    own_layout: str | None = None
    """The host's setting, such as packing, by which the user lays out the batches."""
    own_order: str | None = None
    """The host's setting, such as length grouping, by which the user orders the samples."""
    compiled: bool = False
    warnings: tuple[str, ...] = ()
    """What the reader of the config wants the user to know."""


@dataclass(frozen=True)
class RunConfig:
    """A host's config in smartpad's terms."""

    settings: Settings
    facts: RunFacts
