"""Decides a live trainer's layout: first by rule, then by probe, and the same on every rank."""

from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import Any, TypeVar

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..config.facts import RunFacts
from ..config.settings import Settings
from ..errors import ConfigError
from ..models.attention import has_varlen_kernel
from ..planning.decision import Decision, decide_on_config
from ..planning.rounding import Rounding
from ..run import Run
from .loss import Loss
from .probe import Probe
from .rules import by_model, by_trainer, isolation_obstacle
from .undisturbed import undisturbed

T = TypeVar("T")


def models_of(trainer: Any, model: Any) -> list[Any]:
    reference = getattr(trainer, "ref_model", None)
    return [model] if reference is None else [model, reference]


def decide_by_rule(trainer: Any, run: Run, facts: RunFacts, rounding: Rounding, loss: Loss) -> Decision:
    decision = by_trainer(decide_on_config(facts, run.settings), trainer, loss)
    if decision.lays_out:
        limit = facts.max_length and min(facts.max_length, rounding.learned_positions or facts.max_length)
        for model in models_of(trainer, trainer.model):
            decision = by_model(decision, model, rounding.length(limit) if limit else None)
    return decision


def decide_by_probe(
    decision: Decision, trainer: Any, model: Any, rounding: Rounding, pad_id: int, loss: Loss
) -> tuple[Decision, bool]:
    """Collective. `model` is ready to run. Also returns whether the variable-length kernel may be used."""
    decision = reduce(or_, _from_every_rank(decision))
    varlen = all(_from_every_rank(has_varlen_kernel(trainer.args.device)))
    for each in models_of(trainer, _for_probe(model)):
        if decision.checked().lays_out:
            with undisturbed(each, trainer.args.device):
                decision, varlen = _by_probe(decision, trainer, each, rounding, pad_id, loss, varlen)
    return decision.checked(), varlen


def require_isolation(trainer: Any, model: Any, rounding: Rounding, pad_id: int) -> bool:
    """Collective. Stops unless packed samples stay apart. Returns whether the variable-length kernel may be used."""
    model, varlen = _for_probe(model), all(_from_every_rank(has_varlen_kernel(trainer.args.device)))
    reason = isolation_obstacle(trainer, model)
    if reason is None:
        with undisturbed(model, trainer.args.device):
            found, varlen = _by_probe(Decision(Settings()), trainer, model, rounding, pad_id, Loss(None), varlen)
        reason = found.declined.get("flatten")
    if reason:
        raise ConfigError(
            f"`smartpad.packing` cannot keep this model's samples apart: {reason}. Remove it, or accept that they "
            "attend to each other with `packing_strategy: wrapped`."
        )
    return varlen


def _for_probe(model: Any) -> Any:
    """DDP would broadcast buffers, and has nothing to gather."""
    return model.module if isinstance(model, DistributedDataParallel) else model


def _by_probe(
    decision: Decision, trainer: Any, model: Any, rounding: Rounding, pad_id: int, loss: Loss, varlen: bool
) -> tuple[Decision, bool]:
    mixed = trainer.accelerator.mixed_precision != "no" or trainer.args.bf16 or trainer.args.fp16
    probe = Probe(model, rounding, pad_id, loss.unit == "pair", trainer.args.device, mixed)
    if reason := _agreed(probe.check_rows):
        return decision.without(reason), varlen
    if loss.unit == "token":
        if reason := _agreed(partial(probe.check_loss, trainer.model_accepts_loss_kwargs)):
            return decision.without(reason), varlen
        if probe.reduction == "mean":
            decision = decision.without("the model averages its loss within each micro-batch", "regroup")
    if decision.layout == "flatten":
        reason = _agreed(partial(probe.check_flat, varlen))
        if reason and varlen:  # The kernel may be at fault and not the model.
            varlen = False
            reason = _agreed(partial(probe.check_flat, varlen))
        decision = decision.without(reason, "flatten")
    return decision, varlen


def _agreed(check: Callable[[], str | None]) -> str | None:
    try:
        reason = check()
    except Exception as error:  # Whatever a model raises here, the host's layout still works.
        reason = f"the probe failed ({type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]})"
    return next(filter(None, _from_every_rank(reason)), None)


def _from_every_rank(value: T) -> list[T]:
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
