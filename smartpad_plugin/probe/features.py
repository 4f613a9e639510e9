"""Which checks each feature has to pass, and what is tried when one fails. All of this is collective."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import or_

from torch import nn

from ..data.collation.formats import BatchFormat
from ..device.ranks import from_every_rank
from ..errors import ConfigError
from ..models.calls import Calls
from ..models.loss.objective import objective_of
from ..models.parts import is_recurrent, models_of, text_config, unwrap_model
from ..models.state_kernels import has_state_kernels
from ..patching import comes_from
from ..planning.reach import unprobed
from ..planning.strategy import BATCHING, FLATTENING, Feature, Strategy
from ..step.layout import StepLayout
from .kernel_checks import has_varlen_kernel, kernel_is_right
from .model_checks import LEAKS, NOT_CAUSAL, ModelChecks
from .probe import Check, Probe, first_that_passes

_READS_PADDING = "the model is not causal, and no mask keeps padding from its recurrent layers"
_TAKES_NO_WEIGHTS = "the model averages its loss within each micro-batch, in a way that takes no weights"


def probe_padding(probe: Probe, model: nn.Module) -> str | None:
    """Why more padding would change the training."""
    with probe.running(model) as trained:
        with_loss = probe.info.loss.unit == "token"
        return probe.agreed(probe.checks_of(trained).check_padding, with_loss, probe.compares_gradients)


def probe_left_padding(probe: Probe, model: nn.Module, batch_format: BatchFormat) -> str | None:
    with probe.running(model) as trained:
        return probe.agreed(probe.checks_of(trained).check_left, batch_format)


def probe_passes(probe: Probe, strategy: Strategy, model: nn.Module) -> Strategy:
    """Tries the models alone, on made-up samples. `rehearse` then tries the trainer on real ones."""
    if not (probe.support_of(model).mixers and has_state_kernels(probe.trainer.args.device)):
        strategy = strategy.without("the model uses no such kernel", "state_kernels")
    strategy = _with_varlen_kernel(probe, strategy)
    _require_isolation(strategy)
    with probe.running(model) as trained:
        for own in models_of(probe.trainer, trained):
            checks = probe.checks_of(own)
            if strategy.isolates:  # That is needed under any loss.
                _require_isolation(strategy.without(_check_causal(probe, checks), "isolate"))
                strategy = _try_flat_row(probe, checks, strategy, otherwise=["isolate"])
                _require_isolation(strategy)
            if strategy.checked().makes_passes and not strategy.only_isolates:
                strategy = _try_layouts(probe, checks, strategy, is_trained=own is trained)
    return strategy.checked()


def rehearse(strategy: Strategy, check: Check) -> Strategy:
    """The most of `strategy` that trains as the host does."""
    without: tuple[Feature, ...] = ("state_kernels", "share")
    own_loss: tuple[Feature, ...] = ("skip",) if strategy.pairs else ("skip", "weigh")
    if not (strategy.pairs or strategy.sums_labels):  # Labels of two micro-batches then differ in their weight.
        own_loss = (*own_loss, "regroup")

    def lays_out(features: Sequence[Feature]) -> bool:
        left = strategy.without("it failed", *features)
        return left.lays_out and left.layout not in left.ruled_out

    fallbacks = [
        without[:1],
        without,
        (*without, *own_loss),
        (*without, *FLATTENING),
        (*without, *own_loss, *FLATTENING),
        (*without, *own_loss, "regroup"),
    ]
    return first_that_passes(strategy, check, filter(lays_out, fallbacks), BATCHING).checked()


def probe_calls(probe: Probe, strategy: Strategy, model: nn.Module, layout: StepLayout) -> Strategy:
    """Tries the models alone. The loss is tried on a real micro-batch, when there is one."""
    strategy = _with_varlen_kernel(probe, strategy.without("a call gives them padded rows", "state_kernels"))
    layout = replace(layout, rounding=probe.small_rounding)
    with probe.running(model) as trained:
        for own in models_of(probe.trainer, trained):
            checks = probe.checks_of(own)
            strategy = strategy.without(_check_causal(probe, checks), "call")
            if strategy.uses("call"):
                strategy = _try_flat_row(probe, checks, strategy, otherwise=["call"])
            setup = replace(checks.setup, varlen=strategy.uses("varlen"), multiple=layout.rounding.kernel_multiple)
            calls = Calls([setup], layout, read_only_packages=strategy.settings.read_only_hooks)
            if strategy.uses("call"):
                strategy = strategy.without(probe.agreed(checks.check_call, calls, "right"), "call")
            if not strategy.uses("call"):
                break
            if strategy.uses("left_rows"):
                strategy = strategy.without(probe.agreed(checks.check_call, calls, "left"), "left_rows")
            strategy = _try_sharing(probe, checks, strategy)
    return strategy.checked()


def _with_varlen_kernel(probe: Probe, strategy: Strategy) -> Strategy:
    """And without all that any rank does without."""
    if not has_varlen_kernel(probe.trainer.args.device):
        strategy = strategy.without("the device has no such kernel", "varlen")
    return reduce(or_, from_every_rank(strategy))


def _require_isolation(strategy: Strategy) -> None:
    if strategy.isolates and (obstacle := strategy.why_not("isolate")):
        raise ConfigError(
            f"`smartpad.packing` cannot keep this model's samples apart: {obstacle}. Remove it, or accept that they "
            "attend to each other with `packing_strategy: wrapped`."
        )


def _try_layouts(probe: Probe, checks: ModelChecks, strategy: Strategy, is_trained: bool) -> Strategy:
    loss, reason = probe.info.loss, _check_causal(probe, checks)
    if reason == NOT_CAUSAL:  # The boundaries of a flat row are causal. Padded rows keep the model's own mask.
        strategy = strategy.without(reason, *FLATTENING)
        reason = unprobed(text_config(checks.model), probe.info.longest, causal=False)
        reason = reason or (_READS_PADDING if is_recurrent(checks.model) else None)
    if not reason and loss.unit == "token" and not loss.by_function:
        reason = probe.agreed(checks.check_loss)
    if reason:
        return strategy.without(reason, *BATCHING)

    if loss.unit == "token" and is_trained:
        strategy = _try_token_loss(probe, checks, strategy)
        if not (strategy.sums_labels or strategy.uses("weigh")):
            strategy = strategy.without(_TAKES_NO_WEIGHTS, "regroup")
    if strategy.checked().layout == "flatten" and not strategy.isolates:
        strategy = _try_flat_row(probe, checks, strategy, otherwise=FLATTENING)
    if strategy.layout == "regroup":
        strategy = strategy.without(probe.agreed(checks.check_rows), *BATCHING)
    return _try_sharing(probe, checks, strategy)


def _check_causal(probe: Probe, checks: ModelChecks) -> str | None:
    if (reason := probe.agreed(checks.check_causal)) != NOT_CAUSAL:
        return reason
    return probe.agreed(checks.check_rows) or probe.agreed(checks.check_causal)


def _try_flat_row(probe: Probe, checks: ModelChecks, strategy: Strategy, otherwise: Sequence[Feature]) -> Strategy:
    def check(candidate: Strategy) -> str | None:
        kernels = candidate.uses("varlen"), candidate.uses("state_kernels")
        reason = probe.agreed(checks.check_flat, *kernels)
        return probe.agreed(checks.check_flat, *kernels, 2) if reason == LEAKS else reason

    return first_that_passes(strategy, check, [["state_kernels"], ["state_kernels", "varlen"]], otherwise)


def _try_sharing(probe: Probe, checks: ModelChecks, strategy: Strategy) -> Strategy:
    def check(varlen: bool) -> str | None:
        kernel_forks = not varlen or kernel_is_right(probe.trainer.args.device, forks=True)
        # Ranks that share weights run it together, whatever their kernel does.
        reason = checks.check_shared(varlen, strategy.uses("state_kernels"))
        return reason if kernel_forks else "the variable-length kernel is wrong for more keys than queries"

    if not strategy.uses("share"):
        return strategy
    return strategy.without(probe.agreed(check, strategy.uses("varlen")), "share")


def _try_token_loss(probe: Probe, checks: ModelChecks, strategy: Strategy) -> Strategy:
    """A fused loss is the user's choice and stays. So does any loss where the trainer reads the outputs."""
    loss, trainer = probe.info.loss, probe.trainer
    if loss.by_function:  # The rehearsal checks this, since it passes through the trainer.
        function = trainer.compute_loss_func or trainer.label_smoother
        assert function is not None
        return replace(strategy, sums_labels="num_items_in_batch" in inspect.signature(function).parameters)

    def check(candidate: Strategy) -> str | None:
        return probe.agreed(checks.check_route, objective_of(candidate, loss, checks.model))

    strategy = replace(strategy, sums_labels=checks.reduction == "sum")
    if checks.fused:
        strategy = strategy.without("the model has a fused loss", "weigh")
    if strategy.uses("skip"):
        strategy = strategy.without(check(strategy), "skip")
    if strategy.uses("skip") or not strategy.uses("weigh"):
        return strategy
    # Weights now need full logits in float32. Another library's loss function may take less memory than those.
    is_stock = comes_from(unwrap_model(checks.model).loss_function, ["transformers"])
    if not is_stock or loss.reads_logits or probe.info.facts.compiled:
        return strategy.without("the model's own loss has to run", "weigh")
    return strategy.without(check(strategy), "weigh")
