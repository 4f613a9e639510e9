"""What the rules need to know of a trainer and its models."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import distributions
from typing import Any, Literal

from packaging.version import Version

from ..hooktypes import Loss, ModelSupport

Checkpointing = Literal["off", "plain", "reentrant", "other"]
"""`other` is anything but torch's own function, such as one that offloads."""


@cache
def _installed_torch() -> Version | None:
    return next((Version(package.version) for package in distributions(name="torch")), None)


@dataclass(frozen=True)
class ModelInfo:
    """The defaults describe a decoder like Llama."""

    config: Mapping[str, Any] = field(default_factory=dict)
    """Of the language model."""
    support: ModelSupport = field(default_factory=ModelSupport)
    kind: Literal["decoder", "pooling", "encoder-decoder", "prompt learning", "not transformers"] = "decoder"
    attention: str = "sdpa"
    output_layer: Literal["linear", "other", "unrecognised", "none"] = "linear"
    attention_interface: bool = True
    takes_positions: bool = True
    recurrent: bool = False
    batch_norm: bool = False
    row_adapter: bool = False
    unread_adapter: str | None = None
    """A method of PEFT's that smartpad has not read."""
    sharded: bool = False
    """Whether its weights are, by any means."""
    zero_3: bool = False
    towers: bool = False
    checkpointing: Checkpointing = "off"
    can_checkpoint: bool = True
    known_mlps: bool = True
    unrecognised_code: str | None = None
    """Its `forward` or `loss_function`, if smartpad has not read that."""
    own_backward: str | None = None
    """An autograd function in the model's own code, where the probe has no backward pass."""


@dataclass(frozen=True)
class TrainerInfo:
    """The defaults describe a plain Trainer in one process."""

    world_size: int | None = None
    torch: Version | None = field(default_factory=_installed_torch)
    neftune: bool = False
    router_loss: bool = False
    data_parallel: bool = False
    """torch's `DataParallel`, in one process."""
    tensor_parallel: bool = False
    other_parallelism: bool = False
    has_deepspeed: bool = True
    needs_reentry: bool = False
    """Whether it runs under DeepSpeed or the first FSDP."""
    engine: bool = False
    """Whether DeepSpeed or FSDP runs the model."""
    zero_2_offloads_at_once: bool = False
    deepspeed_counts_passes: bool = False
    offloads: bool = False
    """Whether the host moves activations or layers off the GPU."""
    spread: bool = False
    """Whether one process has the model on several devices."""
    fp8_in_evaluation: bool = False
    updates_in_backward: bool = False
    unknown_hook: str | None = None
    """Like the next three, this names unrecognised code."""
    logit_hook: str | None = None
    sees_micro_batches: str | None = None
    counts_labels: str | None = None


@dataclass(frozen=True)
class Expected:
    """What a host's keys show of the trainer that it will build."""

    loss: Loss | None = None
    """None stands for the usual one of the run's stage."""
    model: ModelInfo = field(default_factory=ModelInfo)
    trainer: TrainerInfo = field(default_factory=TrainerInfo)
    trusts_remote_code: bool = False
