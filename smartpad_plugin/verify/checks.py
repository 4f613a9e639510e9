"""Decides on a live trainer: first by rule, then by probe, and the same on every rank."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from typing import Any, TypeVar

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..config.facts import RunFacts
from ..config.settings import Settings
from ..errors import ConfigError
from ..models.parts import models_of, unwrap_model
from ..models.support import ModelSupport
from ..models.varlen import has_varlen_kernel
from ..planning.decision import Decision, decide_on_config
from ..planning.rounding import Rounding
from ..run import Run
from .loss import Loss
from .probe import Probe
from .rules import by_model, by_trainer, isolation_obstacle
from .undisturbed import undisturbed

T = TypeVar("T")


@dataclass(frozen=True)
class Verdict:
    """The decision, and what the probe has learnt about running a pass."""

    decision: Decision
    varlen: bool
    """Whether the variable-length kernel may be used."""


@dataclass(frozen=True)
class Checks:
    trainer: Any
    run: Run
    facts: RunFacts
    rounding: Rounding
    pad_id: int
    loss: Loss

    def support_of(self, model: Any) -> ModelSupport:
        own = unwrap_model(model)
        return ModelSupport() if own is None else self.run.manager.hook.smartpad_model_support(model=own)

    def by_rule(self) -> Decision:
        trainer, facts, rounding = self.trainer, self.facts, self.rounding
        if facts.model.recurrent and self.support_of(trainer.model).boundaries:
            facts = replace(facts, model=replace(facts.model, recurrent=None))
        decision = by_trainer(decide_on_config(facts, self.run.settings), trainer, self.loss)
        if decision.lays_out:
            limit = facts.max_length and min(facts.max_length, rounding.learned_positions or facts.max_length)
            for model in models_of(trainer, trainer.model):
                decision = by_model(decision, model, self.support_of(model), rounding.length(limit) if limit else None)
        return decision

    def by_probe(self, decision: Decision, model: Any) -> Verdict:
        """Collective. `model` is ready to run."""
        verdict = Verdict(reduce(or_, _from_every_rank(decision)), self._has_varlen_kernel())
        for each in models_of(self.trainer, _for_probe(model)):
            if verdict.decision.checked().lays_out:
                verdict = self._probe(verdict, each)
        verdict.decision.checked()
        return verdict

    def for_packs(self, model: Any) -> Verdict:
        """Collective. Stops unless packed samples stay apart."""
        model, verdict = _for_probe(model), Verdict(Decision(Settings()), self._has_varlen_kernel())
        reason = isolation_obstacle(self.trainer, model, self.support_of(model))
        if reason is None:
            verdict = replace(self, loss=Loss(None))._probe(verdict, model)
            reason = verdict.decision.declined.get("flatten")
        if reason:
            raise ConfigError(
                f"`smartpad.packing` cannot keep this model's samples apart: {reason}. Remove it, or accept that they "
                "attend to each other with `packing_strategy: wrapped`."
            )
        return verdict

    def _has_varlen_kernel(self) -> bool:
        return all(_from_every_rank(has_varlen_kernel(self.trainer.args.device)))

    def _probe(self, verdict: Verdict, model: Any) -> Verdict:
        trainer, args = self.trainer, self.trainer.args
        mixed = trainer.accelerator.mixed_precision != "no" or args.bf16 or args.fp16
        pairs, support = self.loss.unit == "pair", self.support_of(model)
        probe = Probe(model, support, self.rounding, self.pad_id, pairs, args.device, mixed)
        decision, varlen = verdict.decision, verdict.varlen
        with undisturbed(model, args.device):
            reason = _agreed(probe.check_rows)
            if not reason and self.loss.unit == "token":
                reason = _agreed(partial(probe.check_loss, trainer.model_accepts_loss_kwargs))
            if reason:
                return replace(verdict, decision=decision.without(reason))
            if probe.reduction == "mean":
                decision = decision.without("the model averages its loss within each micro-batch", "regroup")
            if decision.layout == "flatten":
                reason = _agreed(partial(probe.check_flat, varlen))
                if reason and varlen:  # The kernel may be at fault and not the model.
                    varlen = False
                    reason = _agreed(partial(probe.check_flat, varlen))
            return replace(verdict, decision=decision.without(reason, "flatten"), varlen=varlen)


def _for_probe(model: Any) -> Any:
    """DDP would broadcast buffers, and has nothing to gather."""
    return model.module if isinstance(model, DistributedDataParallel) else model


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
