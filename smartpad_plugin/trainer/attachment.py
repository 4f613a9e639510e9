"""One trainer's plan and strategy, which every part that smartpad installs on it reads."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property, reduce
from operator import or_
from typing import Any

from ..data.collation.fields import pad_id_of, text_tokenizer
from ..device.ranks import all_reduce_max, from_every_rank
from ..inspection.changes import Changes
from ..inspection.confirm import confirmed_facts
from ..inspection.info import identity_of, inspect_run
from ..models.parts import find_model, pools, text_config
from ..planning.explain import explain_strategy
from ..planning.info import RunInfo
from ..planning.plan import Plan
from ..planning.planner import make_plan
from ..planning.step_rules import NO_CHECKPOINTING, choose_strategy
from ..planning.strategy import Strategy
from ..planning.verdict import verdict
from ..probe.probe import Probe
from ..protocols import Trainer
from ..run import Run
from ..step.exchange import exchange_group
from .counter import TokenCounter
from .lengths import fit_to_data
from .memory.planning import MemoryPlan
from .pad_token import settle_pad_token


class Attachment:
    def __init__(self, trainer: Trainer, run: Run) -> None:
        self.trainer = trainer
        self.run = run
        self.started = False
        """Whether a batch has reached the trainer. From then on the plan stands."""
        self.facts = confirmed_facts(trainer, run.facts)
        self._pad_token, self._pad_reasons = settle_pad_token(trainer, self.tokenizer, run)
        self.info: RunInfo
        self.allowed: Strategy
        """What the rules allow, the same on every rank."""
        self.strategy: Strategy
        """What the run uses. Until the probe has had its say, that is all that is allowed."""
        self.probe_key: Hashable = None
        """It changes whenever the probe may find something else."""
        self.sees_padding: str | None = None
        """Why the loss or the model may see padding. Soft rules then leave the host's batches alone."""
        self.padded_too_far = False
        """Whether that came to light only when loaders were running."""
        self.configured: Plan
        """The plan before any rule has taken its padding away. It is the same on every rank, and passes follow it."""
        self.changes = Changes(run.settings.read_only_hooks)
        self.plan: Plan
        self._make_plan()
        self.memory = MemoryPlan(self)
        self.counter = TokenCounter(trainer, self.pad_id, self.facts.compiled)
        self.count_packs: Callable[[], int | None] | None = None

    @property
    def tokenizer(self) -> Any:
        return getattr(self.trainer, "processing_class", None) or vars(self.trainer).get("tokenizer")

    @property
    def pad_id(self) -> int:
        """A model that pools finds the end of a row by the id in its own config."""
        collator, model = self.trainer.data_collator, self.trainer.model
        owners = collator, text_tokenizer(getattr(collator, "tokenizer", None)), text_tokenizer(self.tokenizer)
        config = text_config(model) if find_model(model) else None
        return pad_id_of(*((config, *owners) if pools(model) else (*owners, config)))

    @property
    def isolates_packs(self) -> bool:
        """Whether training gets smartpad's packs, with their samples kept apart."""
        packing = self.plan.packing
        return packing is not None and packing.training and packing.isolated

    @cached_property
    def exchange_group(self) -> Any:
        """The process group through which ranks trade samples. Its first use is collective."""
        return exchange_group()

    def inspect(self, training: bool = False) -> RunInfo:
        return inspect_run(self.trainer, self.run, self.facts, self.configured.rounding, self.changes.hooks, training)

    def probe(self, training: bool = False) -> Probe:
        return Probe(self.trainer, self.run, self.info, self.configured.rounding, self.pad_id, training)

    def review(self, training: bool = False) -> None:
        """If the run has changed on any rank, apply the rules again, and take the most cautious result. Collective."""
        trainer, training = self.trainer, training or self.trainer.is_in_train
        if not all_reduce_max(trainer.args.device, [self.changes.noticed(trainer, training)])[0]:
            return
        self.info = self.inspect(training)
        own = choose_strategy(self.info).without(self.sees_padding, "pad"), identity_of(trainer, self.info)
        strategies, identities = zip(*from_every_rank(own), strict=True)
        self.allowed = reduce(or_, strategies)
        self.probe_key = identities, tuple(item for item in self.allowed.ruled_out.items() if item[0] != "pad")
        self.changes.noticed(trainer, training)
        if not self.sees_padding and (reason := self.allowed.why_not("pad")):
            self.leave_padding(reason)

    def leave_padding(self, reason: str) -> None:
        """For a reason that shows only after the plan is made."""
        self.sees_padding, self.padded_too_far = reason, self.started
        self.plan = self._leaving_padding(reason)
        self.run.log.announce(self.plan)

    def _leaving_padding(self, reason: str) -> Plan:
        return self.plan.leaving_padding(reason, self.strategy.lays_out or self.plan.packing is not None)

    def adopt(self, strategy: Strategy) -> None:
        """The run goes on with what the probe has left. The log shows each line only once."""
        self.strategy = strategy
        self._tell_verdict()
        for line in explain_strategy(strategy):
            self.run.log.debug(line)
        for line in strategy.warnings():
            self.run.log.warning(line)

    def _tell_verdict(self) -> None:
        """A trainer turns checkpointing on only when it begins to train."""
        strategy, trainer = self.strategy, self.trainer
        is_to_come = trainer.args.gradient_checkpointing and not getattr(trainer, "is_in_train", True)
        if is_to_come and strategy.ruled_out.get("keep") == NO_CHECKPOINTING:
            strategy = strategy.allowing("keep")
        self.run.log.info(verdict(strategy, self.facts, self.plan))

    def confirm(self) -> None:
        """Plan again if the model has become FP8 since smartpad attached."""
        facts = confirmed_facts(self.trainer, self.run.facts)
        if facts.fp8 != self.facts.fp8 and not self.started:
            self.facts = replace(self.facts, fp8=facts.fp8)
            self._make_plan()

    def _make_plan(self) -> None:
        self.configured = made = make_plan(self.facts, self.run.settings, self.run.manager)
        self.changes.scan(self.trainer)
        self.info = self.inspect()
        self.strategy = self.allowed = choose_strategy(self.info).checked()
        reasons = (*made.reasons, *self._pad_reasons)
        plan = replace(made, batching=self.strategy.layout, pad_token=self._pad_token, reasons=reasons)
        self.plan = fit_to_data(plan, self.trainer, self.facts, self.run.settings)
        self.configured = replace(self.plan, batching=made.batching)
        self.sees_padding = self.strategy.why_not("pad")
        if self.sees_padding and not self.facts.batch_effect:  # Which the planner has seen to.
            self.plan = self._leaving_padding(self.sees_padding)
        self._tell_verdict()
        self.run.log.announce(self.plan)
