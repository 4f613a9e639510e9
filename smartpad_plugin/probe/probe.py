"""Sets a trainer's models up for checks, and gives up features until a check passes on every rank."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import lcm
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..hooktypes import ModelSupport
from ..inspection.info import allows_trial_backward, counts_labels, support_of
from ..models.parts import is_float32, is_sharded, models_of, text_config
from ..models.saving.layers import Layers
from ..planning.info import RunInfo
from ..planning.reach import probe_length
from ..planning.rounding import Rounding
from ..planning.step_rules import choose_strategy
from ..planning.strategy import Feature, Strategy
from ..private.of_torch import below_compiler
from ..protocols import Trainer
from ..run import Run
from ..step.ladder import Saves
from .model_checks import ModelChecks, probe_samples
from .ranks import Ranks
from .undisturbed import undisturbed

Check = Callable[[Strategy], str | None]
"""Compares what a strategy computes with the host's result. Gives why they differ, the same on every rank."""

_LARGEST_MULTIPLE = 256


def first_that_passes(
    strategy: Strategy, check: Check, fallbacks: Iterable[Sequence[Feature]], last_resort: Sequence[Feature]
) -> Strategy:
    """Each fallback names features to do without, since a failure does not tell which is at fault. Collective."""
    if not (first_reason := check(strategy)):
        return strategy
    tried, reason = {strategy.features}, first_reason
    for features in fallbacks:
        candidate = strategy.without(first_reason, *features)
        if candidate.features in tried:
            continue
        tried.add(candidate.features)
        if not (found := check(candidate)):
            return candidate
        reason = found
    return strategy.without(reason, *last_resort)


@dataclass(frozen=True)
class Probe:
    trainer: Trainer
    run: Run
    info: RunInfo
    rounding: Rounding
    """The run's. The probe's own samples get `small_rounding`."""
    pad_id: int
    training: bool

    @contextmanager
    def running(self, model: nn.Module) -> Iterator[Any]:
        """Sets the trained model and any reference model up for the probe, and yields the first."""
        self.run.log.debug("the probe is running: it checks with a few short samples that this keeps the loss")
        trained = _below_ddp(model)
        with ExitStack() as stack:
            stack.callback(self.run.add_probe_time, time.perf_counter())
            if self.info.facts.compiled:  # It would compile for the probe's shapes, and miss its hooks.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            # accelerate runs Transformer Engine in FP8 in training mode, which would change its scales.
            training_mode = self.training and not self.info.facts.uses_transformer_engine
            for own in models_of(self.trainer, trained):
                stack.enter_context(undisturbed(own, self.trainer.args.device, training_mode and own is trained))
            if choose_strategy(self.info).uses("recompute"):  # A step may take as little memory.
                stack.enter_context(Layers(self.trainer.model).saving(Saves()))
            yield trained

    def agreed(self, check: Callable[..., str | None], *args: Any, in_step: bool = False) -> str | None:
        """The first reason that `check` gives on any rank. With `in_step`, it holds collectives of its own."""
        in_step = in_step or self.trainer.is_fsdp_enabled or is_sharded(self.trainer.model)
        return Ranks(self.run.log, in_step).agreed(lambda: check(*args))

    def checks_of(self, model: nn.Module) -> ModelChecks:
        samples = probe_samples(self.longest_sample(model), text_config(model).vocab_size, self.trainer.args.device)
        support = self.support_of(model)
        return ModelChecks(
            model,
            support,
            self.small_rounding,
            self.pad_id,
            pairs=self.info.loss.unit == "pair",
            precise=self.is_precise(model),
            samples=samples,
            count=self.count if self.trainer.model_accepts_loss_kwargs else None,
            narrows=not (support.known_forward or self.info.trainer.logit_hook),
        )

    def support_of(self, model: nn.Module) -> ModelSupport:
        return support_of(self.run, model)

    @property
    def small_rounding(self) -> Rounding:
        own = self.rounding
        multiple = own.multiple if own.multiple <= _LARGEST_MULTIPLE else 8
        base, hard = min(own.kernel_multiple, multiple), min(own.least_multiple, multiple)
        shards = self.info.facts.sharding.shards
        return Rounding(
            lcm(multiple, shards), lcm(base, shards), learned_positions=own.learned_positions, hard_multiple=hard
        )

    @property
    def compares_gradients(self) -> bool:
        return self.training and allows_trial_backward(self.trainer, self.info.facts)

    @property
    def count(self) -> torch.Tensor | None:
        """What stands for the trainer's count of labels, if it has one. It is no micro-batch's own."""
        counts = counts_labels(self.trainer, self.info.loss)
        return torch.tensor(101, device=self.trainer.args.device) if counts else None

    @property
    def is_frugal(self) -> bool:
        """Whether the probe has to fit wherever one checkpointed sample does."""
        return self.run.settings.memory_limit != "auto"

    def longest_sample(self, model: nn.Module) -> int:
        table = self.rounding.learned_positions
        limits = filter(None, (self.info.longest, table and table - table % self.small_rounding.least_multiple))
        return probe_length(text_config(model), min(limits, default=None))

    def is_precise(self, model: nn.Module) -> bool:
        args = self.trainer.args
        mixed = self.trainer.accelerator.mixed_precision != "no" or args.bf16 or args.fp16
        return not mixed and all(is_float32(own, args.device) for own in models_of(self.trainer, model))


def _below_ddp(model: nn.Module) -> Any:
    """DDP would broadcast buffers, and has nothing to gather. A compiler's wrapper may be around it."""
    model = below_compiler(model)
    return model.module if isinstance(model, DistributedDataParallel) else model
