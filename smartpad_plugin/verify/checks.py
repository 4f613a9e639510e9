"""Decides on a live trainer: first by rule, then by probe, and the same on every rank."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from typing import Any, TypeVar

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..config.facts import RunFacts
from ..errors import ConfigError
from ..models.output import WEIGHING_ROUTES, LossRoute
from ..models.parts import models_of, unwrap_model
from ..models.support import ModelSupport
from ..models.varlen import has_varlen_kernel
from ..planning.decision import Decision, decide_on_config
from ..planning.rounding import Rounding
from ..run import Run
from ..seams import comes_from
from .loss import Loss
from .probe import Probe
from .rules import by_model, by_trainer, isolation_obstacle, output_obstacle
from .undisturbed import undisturbed

T = TypeVar("T")

_TAKES_NO_WEIGHTS = "the model averages its loss within each micro-batch, in a way that takes no weights"


@dataclass(frozen=True)
class Verdict:
    """The decision, and what the probe has learnt about running a pass."""

    decision: Decision
    varlen: bool
    """Whether the variable-length kernel may be used."""
    summed: bool = False
    """Whether the model divides its loss by the trainer's count of labels, and not by the micro-batch's own."""
    route: LossRoute = "model"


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
                with self._probing(each) as probe:
                    verdict = self._lay_out(verdict, probe, trained=each is _for_probe(model))
        verdict.decision.checked()
        return verdict

    def for_packs(self, decision: Decision, model: Any) -> Verdict:
        """Collective. Stops unless packed samples stay apart, which it allows under any loss."""
        model, verdict = _for_probe(model), Verdict(decision, self._has_varlen_kernel())
        _require_isolation(isolation_obstacle(self.trainer, model, self.support_of(model)))
        with self._probing(model) as probe:
            _require_isolation(_agreed(probe.check_rows))
            reason, varlen = _check_flat(probe, verdict.varlen)
            _require_isolation(reason)
            verdict = replace(verdict, varlen=varlen)
            if decision.skips_unlabelled:
                reason = _agreed(partial(probe.check_loss, self.trainer.model_accepts_loss_kwargs))
                verdict = replace(verdict, decision=decision.without(reason, "skip"))
                verdict = verdict if reason else self._choose_route(verdict, probe)
        verdict.decision.checked()
        return verdict

    def _has_varlen_kernel(self) -> bool:
        return all(_from_every_rank(has_varlen_kernel(self.trainer.args.device)))

    @contextmanager
    def _probing(self, model: Any) -> Iterator[Probe]:
        args = self.trainer.args
        mixed = self.trainer.accelerator.mixed_precision != "no" or args.bf16 or args.fp16
        pairs, support = self.loss.unit == "pair", self.support_of(model)
        with undisturbed(model, args.device):
            yield Probe(model, support, self.rounding, self.pad_id, pairs, args.device, mixed)

    def _lay_out(self, verdict: Verdict, probe: Probe, trained: bool) -> Verdict:
        reason = _agreed(probe.check_rows)
        if not reason and self.loss.unit == "token":
            reason = _agreed(partial(probe.check_loss, self.trainer.model_accepts_loss_kwargs))
        if reason:
            return replace(verdict, decision=verdict.decision.without(reason))
        if self.loss.unit == "token" and trained:
            verdict = self._choose_route(verdict, probe)
            if not verdict.summed and verdict.route not in WEIGHING_ROUTES:
                verdict = replace(verdict, decision=verdict.decision.without(_TAKES_NO_WEIGHTS, "regroup"))
        if verdict.decision.layout != "flatten":
            return verdict
        reason, varlen = _check_flat(probe, verdict.varlen)
        return replace(verdict, decision=verdict.decision.without(reason, "flatten"), varlen=varlen)

    def _choose_route(self, verdict: Verdict, probe: Probe) -> Verdict:
        """A fused loss is the user's choice and stays. So does any loss where the trainer reads the outputs."""
        decision, verdict = verdict.decision, replace(verdict, summed=probe.reduction == "sum")
        if decision.skips_unlabelled:
            route: LossRoute = "fused" if probe.fused else "chunks"
            obstacle = partial(output_obstacle, self.trainer, self.facts.host)
            reason = _agreed(obstacle) or _agreed(partial(probe.check_route, route))
            if not reason:
                return replace(verdict, route=route)
            verdict = replace(verdict, decision=decision.without(reason, "skip"))
        # Another library's loss function may need less memory than full logits in float32 do.
        stock = comes_from(unwrap_model(probe.model).loss_function, ["transformers"]) and not probe.fused
        if not stock or self.loss.reads_logits or self.facts.compiled or _agreed(partial(probe.check_route, "logits")):
            return verdict
        return replace(verdict, route="logits")


def _check_flat(probe: Probe, varlen: bool) -> tuple[str | None, bool]:
    """Why the model cannot be flattened, and whether the variable-length kernel may still be used."""
    reason = _agreed(partial(probe.check_flat, varlen))
    return _check_flat(probe, False) if reason and varlen else (reason, varlen)  # The kernel may be at fault.


def _require_isolation(obstacle: str | None) -> None:
    if obstacle:
        raise ConfigError(
            f"`smartpad.packing` cannot keep this model's samples apart: {obstacle}. Remove it, or accept that they "
            "attend to each other with `packing_strategy: wrapped`."
        )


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
