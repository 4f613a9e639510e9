"""Decides on a live trainer: first by rule, then by probe, and the same on every rank."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import lcm
from operator import or_
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..config.facts import RunFacts
from ..data.collation.formats import BatchFormat
from ..errors import ConfigError
from ..hooktypes import Loss, ModelSupport
from ..models.objective import Tokens
from ..models.parts import is_float32, is_recurrent, is_sharded, models_of, text_config, unwrap_model
from ..models.runner import Models
from ..models.state_kernels import has_state_kernels
from ..models.varlen import has_varlen_kernel, kernel_is_right
from ..planning.decision import Decision
from ..planning.reach import probe_length, unprobed
from ..planning.rounding import Rounding
from ..planning.step_rules import decide
from ..run import Run
from ..seams import comes_from
from .facts import read_model, read_trainer, updates_in_backward
from .findings import Findings, narrowed
from .probe import Probe, probe_samples
from .ranks import Ranks, from_every_rank
from .undisturbed import undisturbed

_LARGEST_MULTIPLE = 256
_READS_PADDING = "the model is not causal, and no mask keeps padding from its recurrent layers"
_TAKES_NO_WEIGHTS = "the model averages its loss within each micro-batch, in a way that takes no weights"


@dataclass(frozen=True)
class Checks:
    trainer: Any
    run: Run
    facts: RunFacts
    rounding: Rounding
    pad_id: int
    loss: Loss
    longest: int | None
    """The longest padded row that the run can make, if that is known."""
    training: bool

    def support_of(self, model: Any) -> ModelSupport:
        own = unwrap_model(model)
        return ModelSupport() if own is None else self.run.manager.hook.smartpad_model_support(model=own)

    @property
    def probe_rounding(self) -> Rounding:
        own = self.rounding
        multiple = own.multiple if own.multiple <= _LARGEST_MULTIPLE else 8
        base, hard = min(own.kernel_multiple, multiple), min(own.least_multiple, multiple)
        multiple, base = (lcm(each, self.facts.sharding.shards) for each in (multiple, base))
        return Rounding(multiple, base, learned_positions=own.learned_positions, hard_multiple=hard)

    @property
    def compares_gradients(self) -> bool:
        """DeepSpeed and FSDP keep account of every backward pass, and some optimizers step within it."""
        trainer = self.trainer
        engine = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or is_sharded(trainer.model)
        return self._training_mode and not engine and not updates_in_backward(trainer)

    def probe_length(self, model: Any) -> int:
        table = self.rounding.learned_positions
        limits = filter(None, (self.longest, table and table - table % self.probe_rounding.least_multiple))
        return probe_length(text_config(model), min(limits, default=None))

    def is_precise(self, model: Any) -> bool:
        args = self.trainer.args
        mixed = self.trainer.accelerator.mixed_precision != "no" or args.bf16 or args.fp16
        return not mixed and all(is_float32(each, args.device) for each in models_of(self.trainer, model))

    @contextmanager
    def running(self, model: Any) -> Iterator[Any]:
        """Sets the trained model and any reference model up for the probe, and yields the first."""
        with ExitStack() as stack:
            if self.facts.compiled:  # It would compile for the probe's shapes, and miss its hooks.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for each in models_of(self.trainer, _for_probe(model)):
                training = self._training_mode and each is _for_probe(model)
                stack.enter_context(undisturbed(each, self.trainer.args.device, training))
            yield _for_probe(model)

    def models(self, models: list[Any], findings: Findings, compiled_for: int | None = None) -> Models:
        multiple = self.rounding.kernel_multiple
        return Models(models, self.support_of, findings.varlen, findings.restarts, multiple, compiled_for)

    def by_rule(self) -> Decision:
        unprobed = self.training and not self.compares_gradients
        models = [
            read_model(each, self.support_of(each), unprobed) for each in models_of(self.trainer, self.trainer.model)
        ]
        lengths: dict[str, Any] = {"longest": self.longest, "kernel_multiple": self.rounding.kernel_multiple}
        trainer = replace(read_trainer(self.trainer), loss=self.loss, models=tuple(models), **lengths)
        return decide(self.facts, self.run.settings, trainer)

    def padding_by_probe(self, model: Any) -> str | None:
        """Collective."""
        with self.running(model) as runnable:
            check = self._probe(runnable).check_padding
            return self.agreed(partial(check, self.loss.unit == "token", self.compares_gradients))

    def left_padding_by_probe(self, model: Any, batch_format: BatchFormat) -> str | None:
        """Collective."""
        with self.running(model) as runnable:
            return self.agreed(partial(self._probe(runnable).check_left, batch_format))

    def by_probe(self, decision: Decision, model: Any) -> Findings:
        """Collective. `model` is ready to run."""
        restarts = bool(self.support_of(model).mixers) and has_state_kernels(self.trainer.args.device)
        agreed = reduce(or_, from_every_rank(decision))
        findings = Findings(agreed, self._has_varlen_kernel(), restarts=all(from_every_rank(restarts)))
        if findings.decision.checked().lays_out:
            with self.running(model) as trained:
                for each in models_of(self.trainer, trained):
                    if findings.decision.checked().lays_out:
                        findings = self._lay_out(findings, self._probe(each), trained=each is trained)
        findings.decision.checked()
        return findings

    def by_rehearsal(self, findings: Findings, check: Callable[[Findings], str | None]) -> Findings:
        """Collective. The most of `findings` that trains as the host does, by `check`."""
        if not (reason := self.agreed(partial(check, findings))):
            return findings
        for narrower in narrowed(findings, reason):
            if not self.agreed(partial(check, narrower)):
                return replace(narrower, decision=narrower.decision.checked())
        return replace(findings, decision=findings.decision.without(reason).checked())

    def when_sharded(self, findings: Findings, check: Callable[[Findings], str | None]) -> Findings:
        """Collective. The ranks run this check in step, whether or not they share weights."""
        reason = Ranks(self.run.log, share_weights=True).agreed(partial(check, findings))
        return replace(findings, decision=findings.decision.without(reason, "shard").checked())

    def for_packs(self, decision: Decision, model: Any) -> Findings:
        """Collective. Stops unless packed samples stay apart, which it allows under any loss."""
        findings = Findings(decision, self._has_varlen_kernel())
        _require_isolation(decision.declined.get("isolate"))
        with self.running(model) as runnable:
            probe = self._probe(runnable)
            _require_isolation(self.agreed(probe.check_rows) or self.agreed(probe.check_causal))
            reason, findings = self._check_flat(probe, findings)
            _require_isolation(reason)
            if decision.skips_unlabelled:
                reason = self.agreed(partial(probe.check_loss, self.trainer.model_accepts_loss_kwargs))
                findings = replace(findings, decision=decision.without(reason, "skip"))
                findings = findings if reason else self._choose_route(findings, probe)
        findings.decision.checked()
        return findings

    @property
    def _training_mode(self) -> bool:
        """accelerate runs Transformer Engine in FP8 in training mode, which would change its scales."""
        return self.training and not (self.facts.fp8 and self.facts.fp8.backend == "te")

    def agreed(self, check: Callable[[], str | None]) -> str | None:
        shared = self.trainer.is_fsdp_enabled or is_sharded(self.trainer.model)
        return Ranks(self.run.log, shared).agreed(check)

    def _has_varlen_kernel(self) -> bool:
        return all(from_every_rank(has_varlen_kernel(self.trainer.args.device)))

    def _probe(self, model: Any) -> Probe:
        samples = probe_samples(self.probe_length(model), text_config(model).vocab_size, self.trainer.args.device)
        support, pairs = self.support_of(model), self.loss.unit == "pair"
        return Probe(model, support, self.probe_rounding, self.pad_id, pairs, self.is_precise(model), samples)

    def _lay_out(self, findings: Findings, probe: Probe, trained: bool) -> Findings:
        reason = self.agreed(probe.check_rows)
        if not reason and (both_ways := self.agreed(probe.check_causal)):
            # The boundaries of a flat row are causal. Padded rows keep the model's own mask.
            findings = replace(findings, decision=findings.decision.without(both_ways, "flatten"))
            reason = unprobed(text_config(probe.model), self.longest, causal=False)
            reason = reason or (_READS_PADDING if is_recurrent(probe.model) else None)
        if not reason and self.loss.unit == "token" and not self.loss.by_function:
            reason = self.agreed(partial(probe.check_loss, self.trainer.model_accepts_loss_kwargs))
        if reason:
            return replace(findings, decision=findings.decision.without(reason))
        if self.loss.unit == "token" and trained:
            findings = self._choose_route(findings, probe)
            if not (findings.tokens.summed or findings.tokens.weighs_labels):
                findings = replace(findings, decision=findings.decision.without(_TAKES_NO_WEIGHTS, "regroup"))
        if findings.decision.checked().layout != "flatten":
            return findings
        reason, findings = self._check_flat(probe, findings)
        decision = findings.decision.without(reason, "flatten")
        if decision.shares:
            decision = decision.without(self.agreed(partial(self._check_shared, probe, findings.varlen)), "share")
        return replace(findings, decision=decision)

    def _check_shared(self, probe: Probe, varlen: bool) -> str | None:
        kernel_forks = not varlen or kernel_is_right(self.trainer.args.device, forks=True)
        reason = probe.check_shared(varlen)  # Ranks that share weights run it together, whatever their kernel does.
        return reason if kernel_forks else "the variable-length kernel is wrong for more keys than queries"

    def _check_flat(self, probe: Probe, findings: Findings) -> tuple[str | None, Findings]:
        """Why the model cannot be flattened, and the findings without the kernels that were at fault."""
        reason = self.agreed(partial(probe.check_flat, findings.varlen, findings.restarts))
        if not (reason and (findings.restarts or findings.varlen)):
            return reason, findings
        return self._check_flat(probe, replace(findings, restarts=False, varlen=findings.varlen and findings.restarts))

    def _choose_route(self, findings: Findings, probe: Probe) -> Findings:
        """A fused loss is the user's choice and stays. So does any loss where the trainer reads the outputs."""
        decision, summed = findings.decision, probe.reduction == "sum"
        findings = replace(findings, tokens=Tokens(summed=summed))
        if self.loss.by_function:  # The rehearsal checks this, since it passes through the trainer.
            function = self.trainer.compute_loss_func or self.trainer.label_smoother
            summed = "num_items_in_batch" in inspect.signature(function).parameters
            return replace(findings, tokens=Tokens("trainer", decision.skips_unlabelled, summed))
        if decision.skips_unlabelled:
            route = Tokens("model" if probe.fused else "smartpad", True, summed)
            reason = self.agreed(partial(probe.check_route, route))
            if not reason:
                return replace(findings, tokens=route)
            findings = replace(findings, decision=decision.without(reason, "skip"))
        # Another library's loss function may need less memory than full logits in float32 do.
        stock = comes_from(unwrap_model(probe.model).loss_function, ["transformers"]) and not probe.fused
        if (
            not stock
            or self.loss.reads_logits
            or self.facts.compiled
            or self.agreed(partial(probe.check_route, Tokens("smartpad")))
        ):
            return findings
        return replace(findings, tokens=Tokens("smartpad", summed=summed))


def _require_isolation(obstacle: str | None) -> None:
    if obstacle:
        raise ConfigError(
            f"`smartpad.packing` cannot keep this model's samples apart: {obstacle}. Remove it, or accept that they "
            "attend to each other with `packing_strategy: wrapped`."
        )


def _for_probe(model: Any) -> Any:
    """DDP would broadcast buffers, and has nothing to gather. A compiler's wrapper may be around it."""
    model = getattr(model, "_modules", {}).get("_orig_mod", model)
    return model.module if isinstance(model, DistributedDataParallel) else model
