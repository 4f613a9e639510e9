"""What a host's keys show of a run's memory and arithmetic."""

from dataclasses import dataclass

# bitsandbytes keeps a scale for every 64 weights: in one byte under double quantisation, and otherwise in four.
_SCALE_BYTES, _WEIGHTS_FOR_A_SCALE = {True: 1.02, False: 4}, 64
_STATES = {"sgd": 0, "lomo": 0, "adafactor": 0.01, "ademamix": 3, "lion": 1, "rmsprop": 1, "adagrad": 1}


@dataclass(frozen=True)
class Adapter:
    rank: int = 8
    targets: tuple[str, ...] = ()
    """The names of the linear layers that get one. Empty for all."""
    dropout: bool = False
    dora: bool = False
    on_experts: bool = False
    """Experts are no linear layers, so they get one only by a setting of its own."""
    whole: tuple[str, ...] = ()
    """The names of modules that train in full beside it."""


@dataclass(frozen=True)
class Zero:
    """How the ranks divide a run's state. FSDP counts as stage 3."""

    stage: int = 0
    deepspeed: bool = False
    ranks: int = 1
    """That the config itself asks for."""


@dataclass(frozen=True)
class Tuning:
    adapter: Adapter | None = None
    weight_bytes: float = 4
    """Of each weight in the model's layers."""
    activation_bytes: int = 4
    quantises_experts: bool = False
    """bitsandbytes takes only linear layers, which experts are not."""
    optimizer: str = "adamw_torch_fused"
    zero: Zero = Zero()
    reference: bool = False
    """Whether the loss also runs a reference model."""
    logit_bytes: float = 12
    """What the host's loss holds at its peak, for each logit."""
    wide_tables: bool = False
    """Whether the embedding, the output layer and the norms are in float32, beside layers in 16 bits."""
    chunks_logits: bool = False
    """Whether the host's loss never holds all of them, as Liger's."""
    own_kernels: bool = False
    """Whether kernels of the host's compute the MLPs, as Liger's do."""
    skips_masked: bool = False
    """Whether attention takes boundaries, as FlashAttention does, and so computes no masked score."""
    skips_unlabelled: bool = False
    """Whether the host's own loss makes logits only where there is a label."""
    labels_prompts: bool = False
    """Whether every token of a sample has a label."""
    on_cpu: bool = False
    """Whether the config asks for that."""
    uncounted: str | None = None
    """The host's setting, such as GaLore, whose memory smartpad cannot estimate."""

    @property
    def sharded(self) -> bool:
        """Whether FSDP divides the weights between the ranks."""
        return self.zero.stage == 3 and not self.zero.deepspeed


def quantised_bytes(bits: int, twice: bool = True) -> float:
    """Of one weight, with its share of the scales."""
    return bits / 8 + _SCALE_BYTES[twice] / _WEIGHTS_FOR_A_SCALE


def state_bytes(optimizer: str, weight_bytes: float) -> float:
    """What the optimizer keeps for each weight that trains. One that is not known counts as Adam."""
    name = optimizer.lower().replace("_", "")
    states = next((count for kind, count in _STATES.items() if kind in name), 2)
    if "4bit" in name or "8bit" in name or "fp8" in name:
        return states * quantised_bytes(4 if "4bit" in name else 8)
    return states * (4 if "32bit" in name or "bnb" in name else weight_bytes)
