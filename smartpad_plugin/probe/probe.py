"""Decides on a live trainer: first by rule, then by probe, and the same on every rank."""

import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import lcm
from operator import or_
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..data.collation.formats import BatchFormat
from ..device.ranks import from_every_rank
from ..errors import ConfigError
from ..hooktypes import ModelSupport
from ..inspection.info import allows_trial_backward, counts_labels, support_of
from ..models.attention.varlen import has_varlen_kernel, kernel_is_right
from ..models.calls import Calls
from ..models.checkpoints import Layers
from ..models.loss.objective import Tokens
from ..models.parts import is_float32, is_recurrent, is_sharded, models_of, output_layer, text_config, unwrap_model
from ..models.runner import Models
from ..models.state_kernels import has_state_kernels
from ..patching import comes_from
from ..planning.info import RunInfo
from ..planning.reach import probe_length, unprobed
from ..planning.rounding import Rounding
from ..planning.step_rules import choose_strategy
from ..planning.strategy import BATCHING, FLATTENING, Strategy
from ..private.of_torch import below_compiler
from ..run import Run
from ..step.layout import StepLayout
from .findings import Findings, narrowed
from .model_checks import LEAKS, NOT_CAUSAL, Probe, probe_samples
from .ranks import Ranks
from .undisturbed import undisturbed

_LARGEST_MULTIPLE = 256
_READS_PADDING = "the model is not causal, and no mask keeps padding from its recurrent layers"
_TAKES_NO_WEIGHTS = "the model averages its loss within each micro-batch, in a way that takes no weights"


@dataclass(frozen=True)
class Checks:
    trainer: Any
    run: Run
    info: RunInfo
    rounding: Rounding
    pad_id: int
    training: bool

    def support_of(self, model: Any) -> ModelSupport:
        return support_of(self.run, model)

    @property
    def probe_rounding(self) -> Rounding:
        own = self.rounding
        multiple = own.multiple if own.multiple <= _LARGEST_MULTIPLE else 8
        base, hard = min(own.kernel_multiple, multiple), min(own.least_multiple, multiple)
        multiple, base = (lcm(each, self.info.facts.sharding.shards) for each in (multiple, base))
        return Rounding(multiple, base, learned_positions=own.learned_positions, hard_multiple=hard)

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

    def probe_length(self, model: Any) -> int:
        table = self.rounding.learned_positions
        limits = filter(None, (self.info.longest, table and table - table % self.probe_rounding.least_multiple))
        return probe_length(text_config(model), min(limits, default=None))

    def is_precise(self, model: Any) -> bool:
        args = self.trainer.args
        mixed = self.trainer.accelerator.mixed_precision != "no" or args.bf16 or args.fp16
        return not mixed and all(is_float32(each, args.device) for each in models_of(self.trainer, model))

    @contextmanager
    def running(self, model: Any) -> Iterator[Any]:
        """Sets the trained model and any reference model up for the probe, and yields the first."""
        self.run.log.info("the probe is running: it checks with a few short samples that this keeps the loss")
        with ExitStack() as stack:
            stack.callback(self.run.add_probe_time, time.perf_counter())
            if self.info.facts.compiled:  # It would compile for the probe's shapes, and miss its hooks.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for each in models_of(self.trainer, _for_probe(model)):
                training = self._training_mode and each is _for_probe(model)
                stack.enter_context(undisturbed(each, self.trainer.args.device, training))
            if self.is_frugal and choose_strategy(self.info).uses("recompute"):
                stack.enter_context(Layers(self.trainer.model).keeping(0))
            yield _for_probe(model)

    def models(self, models: list[Any], findings: Findings, compiled_for: int | None = None) -> Models:
        multiple = self.rounding.kernel_multiple
        return Models(models, self.support_of, findings.varlen, findings.restarts, multiple, compiled_for)

    def padding_by_probe(self, model: Any) -> str | None:
        """Collective."""
        with self.running(model) as runnable:
            check = self._probe(runnable).check_padding
            return self.agreed(partial(check, self.info.loss.unit == "token", self.compares_gradients))

    def left_padding_by_probe(self, model: Any, batch_format: BatchFormat) -> str | None:
        """Collective."""
        with self.running(model) as runnable:
            return self.agreed(partial(self._probe(runnable).check_left, batch_format))

    def by_probe(self, strategy: Strategy, model: Any) -> Findings:
        """Collective. `model` is ready to run."""
        restarts = bool(self.support_of(model).mixers) and has_state_kernels(self.trainer.args.device)
        strategy = reduce(or_, from_every_rank(strategy))
        findings = Findings(strategy, self._has_varlen_kernel(), restarts=all(from_every_rank(restarts)))
        _require_isolation(strategy.isolates and strategy.why_not("isolate"))
        with self.running(model) as trained:
            for each in models_of(self.trainer, trained):
                probe = self._probe(each)
                findings = self._isolate(findings, probe) if strategy.isolates else findings
                if findings.strategy.checked().makes_passes and not findings.strategy.only_isolates:
                    findings = self._lay_out(findings, probe, trained=each is trained)
        findings.strategy.checked()
        return findings

    def for_calls(self, strategy: Strategy, model: Any, layout: StepLayout) -> tuple[Strategy, Calls]:
        """Collective. Tries the models alone. The loss is tried on a real micro-batch, when there is one."""
        findings, takes_left = Findings(reduce(or_, from_every_rank(strategy)), self._has_varlen_kernel()), True
        watchers = self.run.settings.read_only_hooks
        with self.running(model) as trained:
            for each in models_of(self.trainer, trained):
                probe = self._probe(each)
                reason = self._check_causal(probe)
                reason, findings = (reason, findings) if reason else self._check_flat(probe, findings)
                for_probe = replace(layout, rounding=self.probe_rounding)
                calls = Calls([each], self.support_of, for_probe, findings.varlen, True, watchers)
                reason = reason or self.agreed(partial(probe.check_call, calls, "right"))
                strategy = findings.strategy.without(reason, "call")
                if not strategy.uses("call"):
                    break
                takes_left = takes_left and not self.agreed(partial(probe.check_call, calls, "left"))
                if strategy.uses("share"):
                    strategy = strategy.without(
                        self.agreed(partial(self._check_shared, probe, findings.varlen)), "share"
                    )
                findings = replace(findings, strategy=strategy)
        layout = replace(layout, shares=strategy.uses("share") and layout.shares)
        models = models_of(self.trainer, model)
        return strategy.checked(), Calls(models, self.support_of, layout, findings.varlen, takes_left, watchers)

    def by_rehearsal(self, findings: Findings, check: Callable[[Findings], str | None]) -> Findings:
        """Collective. The most of `findings` that trains as the host does, by `check`."""
        if not (reason := self.agreed(partial(check, findings))):
            return findings
        for narrower in narrowed(findings, reason):
            if not self.agreed(partial(check, narrower)):
                return replace(narrower, strategy=narrower.strategy.checked())
        return replace(findings, strategy=findings.strategy.without(reason, *BATCHING).checked())

    def when_sharded(self, findings: Findings, check: Callable[[Findings], str | None]) -> Findings:
        """Collective. The ranks run this check in step, whether or not they share weights."""
        reason = Ranks(self.run.log, share_weights=True).agreed(partial(check, findings))
        return replace(findings, strategy=findings.strategy.without(reason, "shard").checked())

    @property
    def _training_mode(self) -> bool:
        """accelerate runs Transformer Engine in FP8 in training mode, which would change its scales."""
        return self.training and not self.info.facts.uses_transformer_engine

    def agreed(self, check: Callable[[], str | None]) -> str | None:
        shared = self.trainer.is_fsdp_enabled or is_sharded(self.trainer.model)
        return Ranks(self.run.log, shared).agreed(check)

    def _has_varlen_kernel(self) -> bool:
        return all(from_every_rank(has_varlen_kernel(self.trainer.args.device)))

    def _probe(self, model: Any) -> Probe:
        samples = probe_samples(self.probe_length(model), text_config(model).vocab_size, self.trainer.args.device)
        support, pairs = self.support_of(model), self.info.loss.unit == "pair"
        count = self.count if self.trainer.model_accepts_loss_kwargs else None
        narrows = not (support.known_forward or self.info.trainer.logit_hook)
        precise = self.is_precise(model)
        return Probe(model, support, self.probe_rounding, self.pad_id, pairs, precise, samples, count, narrows)

    def _isolate(self, findings: Findings, probe: Probe) -> Findings:
        """Stops unless packed samples stay apart, which it allows under any loss."""
        _require_isolation(self._check_causal(probe))
        reason, findings = self._check_flat(probe, findings)
        _require_isolation(reason)
        return findings

    def _lay_out(self, findings: Findings, probe: Probe, trained: bool) -> Findings:
        if (reason := self._check_causal(probe)) == NOT_CAUSAL:
            # The boundaries of a flat row are causal. Padded rows keep the model's own mask.
            findings = replace(findings, strategy=findings.strategy.without(reason, *FLATTENING))
            reason = unprobed(text_config(probe.model), self.info.longest, causal=False)
            reason = reason or (_READS_PADDING if is_recurrent(probe.model) else None)
        if not reason and self.info.loss.unit == "token" and not self.info.loss.by_function:
            reason = self.agreed(probe.check_loss)
        if reason:
            return replace(findings, strategy=findings.strategy.without(reason, *BATCHING))
        if self.info.loss.unit == "token" and trained:
            findings = self._choose_route(findings, probe)
            if not (findings.tokens.summed or findings.tokens.weighs_labels):
                findings = replace(findings, strategy=findings.strategy.without(_TAKES_NO_WEIGHTS, "regroup"))
        if findings.strategy.checked().layout == "flatten" and not findings.strategy.isolates:
            reason, findings = self._check_flat(probe, findings)
        strategy = findings.strategy.without(reason, *FLATTENING)
        if strategy.layout == "regroup":
            strategy = strategy.without(self.agreed(probe.check_rows), *BATCHING)
        if strategy.uses("share"):
            strategy = strategy.without(self.agreed(partial(self._check_shared, probe, findings.varlen)), "share")
        return replace(findings, strategy=strategy)

    def _check_causal(self, probe: Probe) -> str | None:
        if (reason := self.agreed(probe.check_causal)) != NOT_CAUSAL:
            return reason
        return self.agreed(probe.check_rows) or self.agreed(probe.check_causal)

    def _check_shared(self, probe: Probe, varlen: bool) -> str | None:
        kernel_forks = not varlen or kernel_is_right(self.trainer.args.device, forks=True)
        reason = probe.check_shared(varlen)  # Ranks that share weights run it together, whatever their kernel does.
        return reason if kernel_forks else "the variable-length kernel is wrong for more keys than queries"

    def _check_flat(self, probe: Probe, findings: Findings) -> tuple[str | None, Findings]:
        """Why the model cannot be flattened, and the findings without the kernels that were at fault."""
        check = partial(probe.check_flat, findings.varlen, findings.restarts)
        if (reason := self.agreed(check)) == LEAKS:
            reason = self.agreed(partial(check, 2))
        if not (reason and (findings.restarts or findings.varlen)):
            return reason, findings
        return self._check_flat(probe, replace(findings, restarts=False, varlen=findings.varlen and findings.restarts))

    def _choose_route(self, findings: Findings, probe: Probe) -> Findings:
        """A fused loss is the user's choice and stays. So does any loss where the trainer reads the outputs."""
        strategy, summed = findings.strategy, probe.reduction == "sum"
        findings = replace(findings, tokens=Tokens(summed=summed))
        if self.info.loss.by_function:  # The rehearsal checks this, since it passes through the trainer.
            function = self.trainer.compute_loss_func or self.trainer.label_smoother
            summed = "num_items_in_batch" in inspect.signature(function).parameters
            return replace(findings, tokens=Tokens("trainer", strategy.uses("skip"), summed))
        if strategy.uses("skip"):
            # accelerate has Transformer Engine's FP8 on only within the model's `forward`.
            once = any(comes_from(type(each), ["transformer_engine"]) for each in output_layer(probe.model).modules())
            route = Tokens("model" if probe.fused else "smartpad", True, summed, once)
            reason = self.agreed(partial(probe.check_route, route))
            if not reason:
                return replace(findings, tokens=route)
            findings = replace(findings, strategy=strategy.without(reason, "skip"))
        # Another library's loss function may need less memory than full logits in float32 do.
        stock = comes_from(unwrap_model(probe.model).loss_function, ["transformers"]) and not probe.fused
        weighs = stock and not (self.info.loss.reads_logits or self.info.facts.compiled)
        if weighs and not self.agreed(partial(probe.check_route, route := Tokens("smartpad", summed=summed))):
            return replace(findings, tokens=route)
        return findings


def _require_isolation(obstacle: object) -> None:
    if obstacle:
        raise ConfigError(
            f"`smartpad.packing` cannot keep this model's samples apart: {obstacle}. Remove it, or accept that they "
            "attend to each other with `packing_strategy: wrapped`."
        )


def _for_probe(model: Any) -> Any:
    """DDP would broadcast buffers, and has nothing to gather. A compiler's wrapper may be around it."""
    model = below_compiler(model)
    return model.module if isinstance(model, DistributedDataParallel) else model
