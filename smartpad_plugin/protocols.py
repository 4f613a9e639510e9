"""What smartpad uses of a trainer, for the type checker. transformers' own class has most of this as optional."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from accelerate import Accelerator
    from torch import Tensor, nn
    from torch.optim import Optimizer
    from transformers import TrainerCallback, TrainerState, TrainingArguments
    from transformers.trainer_callback import CallbackHandler


class Trainer(Protocol):
    args: TrainingArguments
    state: TrainerState
    accelerator: Accelerator
    callback_handler: CallbackHandler
    model: nn.Module
    model_wrapped: nn.Module
    """Within DDP, FSDP or DeepSpeed's engine, once training has begun."""
    optimizer: Optimizer | None

    train_dataset: Any
    eval_dataset: Any
    data_collator: Any
    processing_class: Any

    compute_loss_func: Callable[..., Tensor] | None
    label_smoother: Callable[..., Tensor] | None
    compute_metrics: Callable[..., Any] | None
    model_accepts_loss_kwargs: bool
    is_in_train: bool
    is_deepspeed_enabled: bool
    is_fsdp_enabled: bool
    is_model_parallel: bool

    def add_callback(self, callback: TrainerCallback) -> None: ...

    def remove_callback(self, callback: TrainerCallback) -> None: ...

    def get_total_train_batch_size(self, args: Any) -> int: ...

    def get_tp_size(self) -> int: ...
