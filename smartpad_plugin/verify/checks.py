"""Decides a live trainer's layout: first by rule, then by probe, and the same on every rank."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any, TypeVar

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..config.facts import RunFacts
from ..errors import ConfigError
from ..models.attention import has_varlen_kernel
from ..planning.layout import EXACT_LAYOUTS, Layout, Obstacles, choose_layout, config_obstacles
from ..planning.rounding import Rounding
from ..run import Run
from ..step.build import Builder
from .loss import Loss
from .probe import Probe
from .rules import isolation_obstacle, model_obstacles, trainer_obstacles
from .undisturbed import undisturbed

T = TypeVar("T")


@dataclass(frozen=True)
class Decision:
    layout: Layout
    movable: bool
    varlen: bool


def models_of(trainer: Any, model: Any) -> list[Any]:
    reference = getattr(trainer, "ref_model", None)
    return [model] if reference is None else [model, reference]


def expected_layout(trainer: Any, run: Run, facts: RunFacts, rounding: Rounding) -> Layout:
    loss = run.manager.hook.smartpad_describe_loss(trainer=trainer)
    return choose_layout(run.settings.batching, _by_rule(trainer, run, facts, rounding, loss))[0]


def decide(
    trainer: Any, model: Any, run: Run, facts: RunFacts, builder: Builder, loss: Loss, unsuitable: str | None
) -> Decision:
    """Collective. `model` is ready to run, and `unsuitable` is what this rank found wrong with its first batches."""
    requested = run.settings.batching
    obstacles = _by_rule(trainer, run, facts, builder.rounding, loss) | Obstacles.to_both(unsuitable)
    obstacles = reduce(or_, _from_every_rank(obstacles))
    varlen = all(_from_every_rank(has_varlen_kernel(trainer.args.device)))
    for each in models_of(trainer, _for_probe(model)):
        layout, _ = choose_layout(requested, obstacles)
        if layout in EXACT_LAYOUTS:
            with undisturbed(each, trainer.args.device):
                found, varlen = _by_probe(trainer, each, builder, loss, layout == "flatten", varlen)
            obstacles |= found
    layout, why = choose_layout(requested, obstacles)
    run.log.info(why)
    return Decision(layout, movable=obstacles.regroup is None, varlen=varlen)


def require_isolation(trainer: Any, model: Any, builder: Builder) -> bool:
    """Collective. Stops unless packed samples stay apart. Returns whether the variable-length kernel may be used."""
    model, varlen = _for_probe(model), all(_from_every_rank(has_varlen_kernel(trainer.args.device)))
    reason = isolation_obstacle(trainer, model)
    if reason is None:
        with undisturbed(model, trainer.args.device):
            found, varlen = _by_probe(trainer, model, builder, Loss(None), True, varlen)
        reason = found.flatten
    if reason:
        raise ConfigError(
            f"`smartpad.packing` cannot keep this model's samples apart: {reason}. Remove it, or accept that they "
            "attend to each other with `packing_strategy: wrapped`."
        )
    return varlen


def _for_probe(model: Any) -> Any:
    """DDP would broadcast buffers, and has nothing to gather."""
    return model.module if isinstance(model, DistributedDataParallel) else model


def _by_rule(trainer: Any, run: Run, facts: RunFacts, rounding: Rounding, loss: Loss) -> Obstacles:
    obstacles = config_obstacles(facts, run.settings) | trainer_obstacles(trainer, loss)
    if run.settings.batching in ("host", "group_by_length") or (obstacles.flatten and obstacles.regroup):
        return obstacles
    limit = facts.max_length and min(facts.max_length, rounding.learned_positions or facts.max_length)
    longest = rounding.length(limit) if limit else None
    return reduce(or_, (model_obstacles(model, longest) for model in models_of(trainer, trainer.model)), obstacles)


def _by_probe(
    trainer: Any, model: Any, builder: Builder, loss: Loss, flatten: bool, varlen: bool
) -> tuple[Obstacles, bool]:
    mixed = trainer.accelerator.mixed_precision != "no" or trainer.args.bf16 or trainer.args.fp16
    probe = Probe(model, builder, loss.unit == "pair", trainer.args.device, mixed)
    if reason := _agreed(probe.check_rows):
        return Obstacles.to_both(reason), varlen

    obstacles = Obstacles()
    if loss.unit == "token":
        if reason := _agreed(partial(probe.check_loss, trainer.model_accepts_loss_kwargs)):
            return Obstacles.to_both(reason), varlen
        if probe.reduction == "mean":
            obstacles = Obstacles(regroup="the model averages its loss within each micro-batch")
    if flatten:
        reason = _agreed(partial(probe.check_flat, varlen))
        if reason and varlen:  # The kernel may be at fault and not the model.
            varlen = False
            reason = _agreed(partial(probe.check_flat, varlen))
        obstacles |= Obstacles(flatten=reason)
    return obstacles, varlen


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
