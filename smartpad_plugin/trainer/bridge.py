"""Does within a step what the trainer's loop would do around each micro-batch, and keeps TRL's logs right."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import is_dataclass
from functools import partial
from traceback import walk_stack
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..config.facts import RunFacts
from ..device.copies import to_device
from ..device.ranks import from_every_rank
from ..inspection.info import offloads
from ..inspection.loss import step_methods
from ..models.parts import is_sharded
from ..origins import overrides
from ..patching import Method, around, patch_attr, remove_wrappers, shadow_attr, wrap_method
from ..private.of_trainers import (
    COUNT_LABELS,
    GET_EVAL_SAMPLER,
    LOOPS,
    METRIC_STORES,
    TOKEN_COUNT,
    log_token_count,
    prepare_inputs,
    set_sync_gradients,
)
from ..protocols import Trainer

Layer = Callable[..., Any]
"""Gets the method below it, and then that method's arguments."""

_LARGEST_STATE = 1 << 16


class LossCall(NamedTuple):
    """The arguments of a call of `compute_loss`."""

    model: nn.Module
    inputs: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


AroundLoss = Callable[[LossCall], AbstractContextManager[Any]]
"""Gives the block within which that call is to run."""


def connect(trainer: Trainer, routes: Mapping[str, Sequence[Layer | None]]) -> None:
    """Wrap each method in its layers, outermost first. A layer that is None is left out."""
    for name, layers in routes.items():
        # Before transformers 4.57, labels are counted inside `get_batch_samples`.
        if any(layers) and (name != COUNT_LABELS or hasattr(trainer, name)):
            around(trainer, name, *filter(None, layers))


def is_called_by_the_loop() -> bool:
    """Whether the trainer's own loop is the caller. Only that is sure to train on each batch that it draws."""
    frames = (frame for frame, _ in walk_stack(None) if frame.f_globals.get("__name__", "").startswith("transformers."))
    return next((frame.f_code.co_name for frame in frames), None) in LOOPS


def sampling_evaluation_by(trainer: Trainer, sampler_of: Callable[[Any], Any]) -> AbstractContextManager[None]:
    return patch_attr(trainer, **{GET_EVAL_SAMPLER: sampler_of})


@contextmanager
def in_training_mode(model: nn.Module) -> Iterator[None]:
    """The trainer calls `train()` within a pass, where a model's own may replace a patch. So it is called before."""
    model.train()
    modes = [module.training for module in model.modules()]

    def train(original: Method, mode: bool = True) -> Any:
        return model if mode and modes == [module.training for module in model.modules()] else original(mode)

    with wrap_method(model, "train", train):
        yield


def count_labels(trainer: Trainer, batches: Sequence[Any]) -> Any:
    """What the trainer divides these evaluation batches' summed loss by, or None. Collective."""
    count = getattr(trainer, COUNT_LABELS, None)
    return count and count(batches, trainer.args.device)


def count_withheld(trainer: Trainer, tokens: int) -> None:
    """TRL logs how many tokens it has trained on, and counts only those in the rows that it gets. Collective."""
    if hasattr(trainer, TOKEN_COUNT):
        if trainer.args.world_size > 1:
            own = to_device(torch.tensor(tokens), trainer.args.device)
            tokens = int(trainer.accelerator.gather_for_metrics(own).sum())
        setattr(trainer, TOKEN_COUNT, getattr(trainer, TOKEN_COUNT) + tokens)


def loss_of(trainer: Trainer, model: nn.Module, inputs: dict[str, Any], count: Any) -> Any:
    """The loss of `training_step`, from a copy of the trainer, since trainers count tokens and list metrics there."""
    twin = _twin(trainer)
    with twin.compute_loss_context_manager():
        return twin.compute_loss(model, prepare_inputs(twin, inputs), num_items_in_batch=count)


def prepared_loss_of(trainer: Trainer, call: LossCall, model: nn.Module) -> Any:
    """The same for a call of `compute_loss` that the trainer is about to make."""
    loss = _twin(trainer).compute_loss(model, copy.copy(call.inputs), *call.args, **call.kwargs)
    return loss[0] if isinstance(loss, tuple) else loss


def _twin(trainer: Trainer) -> Any:
    twin = copy.copy(trainer)
    remove_wrappers(twin)
    vars(twin).update(_copied(vars(twin)))
    return twin


def _copied(value: Any) -> Any:
    """Of the kinds of value in which counts, metrics and running means are kept."""
    if isinstance(value, Accelerator):
        # TRL gathers within the loss, and would wait there for a rank on which the probe has failed.
        alone = copy.copy(value)
        alone.gather = alone.gather_for_metrics = alone.reduce = _own
        return alone
    if isinstance(value, dict):
        copied = copy.copy(value)
        copied.update({key: _copied(item) for key, item in value.items()})
        return copied
    if is_dataclass(type(value)) and hasattr(value, "__dict__"):
        copied = copy.copy(value)
        vars(copied).update(_copied(vars(value)))
        return copied
    if torch.is_tensor(value) and value.numel() <= _LARGEST_STATE and not value.requires_grad:
        return value.clone()
    return copy.copy(value) if type(value) in (list, deque) else value


@contextmanager
def accumulating(trainer: Trainer, model: nn.Module, last: bool) -> Iterator[None]:
    """Run a pass as the trainer's loop runs a micro-batch: only the last one syncs gradients and steps DeepSpeed."""
    accelerator = trainer.accelerator
    state, ends_step = accelerator.gradient_state, accelerator.sync_gradients
    # FSDP keeps whole gradients until they are synced, which a run without accumulation may have no memory for.
    syncs = trainer.args.gradient_accumulation_steps == 1 or state.plugin_kwargs.get("sync_each_batch")
    set_sync_gradients(accelerator, ends_step and last)
    try:
        with nullcontext() if last or syncs or trainer.is_deepspeed_enabled else accelerator.no_sync(model):
            yield
    finally:
        set_sync_gradients(accelerator, ends_step)


def is_data_parallel(trainer: Trainer) -> bool:
    """Whether there are other ranks, and each has batches of its own."""
    if trainer.args.world_size == 1 or not dist.is_initialized():
        return False
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    return getattr(parallelism, "non_data_parallel_size", 1) == 1 and trainer.get_tp_size() == 1


def runs_layers_together(trainer: Trainer, facts: RunFacts) -> bool:
    """Whether a layer holds a collective, so that ranks have to recompute the same ones."""
    if trainer.args.world_size == 1:
        return False
    engine = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or is_sharded(trainer.model)
    return bool(engine or facts.sharding.shards > 1 or facts.tiling or not is_data_parallel(trainer))


def can_redo_step(trainer: Trainer, facts: RunFacts) -> bool:
    """Only where no other rank waits within a pass. An error in mid-pass leaves offloading broken."""
    if offloads(trainer) or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return False
    if not isinstance(model := trainer.model_wrapped, DistributedDataParallel):
        return bool(trainer.accelerator.distributed_type == "NO")
    vouched = any(overrides(trainer, name) for name in step_methods(type(trainer)))
    return not (vouched or facts.compiled or model.static_graph or runs_layers_together(trainer, facts))


def _metric_lists(trainer: Trainer, mode: str) -> dict[tuple[str, str], list[float]]:
    stores = {name: getattr(trainer, name, {}).get(mode, {}) for name in METRIC_STORES}
    found = {(name, key): values for name, store in stores.items() for key, values in store.items()}
    # `num_tokens` is a running total.
    return {key: values for key, values in found.items() if type(values) is list and key[1] != "num_tokens"}


@contextmanager
def gathering_afterwards(trainer: Trainer) -> Iterator[None]:
    """TRL gathers within its losses, but only for its logs. Here the ranks average those once, after the block."""
    before = {key: len(values) for key, values in _metric_lists(trainer, "train").items()}
    tokens = vars(trainer).get(TOKEN_COUNT, 0)
    with shadow_attr(trainer.accelerator, **dict.fromkeys(("gather", "gather_for_metrics"), _own)):
        yield
    if not any(hasattr(trainer, name) for name in METRIC_STORES):
        return
    lists = {key: values for key, values in _metric_lists(trainer, "train").items() if values[before.get(key, 0) :]}
    means = {key: float(np.mean(values[before.get(key, 0) :])) for key, values in lists.items()}
    every = from_every_rank((means, vars(trainer).get(TOKEN_COUNT, 0) - tokens))
    for key, values in lists.items():
        mean, start = float(np.mean([own[key] for own, _ in every if key in own])), before.get(key, 0)
        values[start:] = [mean] * (len(values) - start)
    if added := sum(own for _, own in every):
        log_token_count(trainer, tokens + added)


def _own(value: Any, *_: Any, **__: Any) -> Any:
    """A gather gives a number one axis."""
    return torch.atleast_1d(value) if torch.is_tensor(value) else value


@contextmanager
def averaging_metrics(trainer: Trainer, mode: str, weights: Sequence[float], batches: int) -> Iterator[None]:
    """TRL's trainers list each metric once for a micro-batch, and log the mean.

    Passes of these `weights` leave the entries that `batches` micro-batches would have left, or none after an error.
    """
    lists = partial(_metric_lists, trainer, mode)
    before = {key: len(values) for key, values in lists().items()}
    tokens = {name: value for name, value in vars(trainer).items() if name == TOKEN_COUNT}
    try:
        yield
    except Exception:
        vars(trainer).update(tokens)
        for key, values in lists().items():
            del values[before.get(key, 0) :]
        raise
    for key, values in lists().items():
        added = values[before.get(key, 0) :]
        if len(added) == len(weights) and any(weights):
            values[-len(added) :] = [float(np.average(added, weights=weights))] * batches
