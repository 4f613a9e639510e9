"""What the trainers of transformers and TRL, accelerate and DeepSpeed have no public way to."""

from collections.abc import Callable
from typing import Any

# Methods of a trainer.
LOOPS = ("_inner_training_loop", "_run_epoch")
INNER_LOSS = "_compute_loss"
COUNT_LABELS = "_get_num_items_in_batch"
GET_TRAIN_SAMPLER = "_get_train_sampler"
GET_EVAL_SAMPLER = "_get_eval_sampler"
SAVE_CHECKPOINT = "_save_checkpoint"
# GRPO and RLOO score their rows outside the loss too, for the reference and the old policy.
SCORE_ROWS = "_get_per_token_logps_and_entropies"

# Where TRL's trainers count the tokens that they have trained on, and list their metrics.
TOKEN_COUNT = "_total_train_tokens"
METRIC_STORES = ("_metrics", "_stored_metrics")


def log_token_count(trainer: Any, tokens: int) -> None:
    trainer._total_train_tokens = tokens
    trainer._metrics["train"]["num_tokens"] = [tokens]


def prepare_inputs(trainer: Any, inputs: Any) -> Any:
    return trainer._prepare_inputs(inputs)


def dropping_unused_columns(trainer: Any, collator: Callable[..., Any]) -> Any:
    return trainer._get_collator_with_removed_columns(collator, "packed")


def set_sync_gradients(accelerator: Any, syncs: bool) -> None:
    accelerator.gradient_state._set_sync_gradients(syncs)


def forget_zero_trace(offload: Any, *_: Any) -> None:
    """ZeRO-3 decides from its first trace, for good, which weights to keep for a backward pass. The probe has none."""
    coordinator = offload.get_param_coordinator()
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()
