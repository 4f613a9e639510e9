"""Predicts from a model's files what a run decides only once it has loaded them."""

from dataclasses import replace
from math import inf

from ..config.facts import RunFacts
from ..config.settings import Settings
from ..config.tokenizer import read_special_tokens, read_vocabulary
from ..families.decoders import missing_kernels
from ..families.towers import TOWERS
from ..planning.explain import explain_strategy
from ..planning.info import RunInfo
from ..planning.pad_token import choose_pad_token
from ..planning.plan import Plan
from ..planning.step_rules import choose_strategy
from ..planning.strategy import BATCHING, Strategy


def expected_strategy(facts: RunFacts, settings: Settings) -> Strategy:
    """The strategy that training makes, if the probe finds nothing."""
    strategy, towers = choose_strategy(RunInfo.expected(facts, settings)), facts.model.with_towers
    if towers not in (None, *TOWERS) and facts.gets_media:  # Training finds this in its first batch.
        return strategy.without(f"the batches hold inputs for the towers of {towers}, which is not built in", *BATCHING)
    return strategy


def doubts(strategy: Strategy, facts: RunFacts, with_data: bool) -> str:
    """What only training can tell."""
    if not ((strategy.makes_passes or strategy.uses("call")) and facts.training):
        return ""
    if not facts.model.text:
        return "The model's config could not be read. Audio models, remote code and some other families gain nothing."
    if strategy.fixes_sizes and not with_data:
        return "Under `torch_compile` this depends on the samples' lengths, which `--data` reads."
    return "Before its first step, the run checks on the model that this keeps the loss."


def with_expectations(plan: Plan, facts: RunFacts, strategy: Strategy) -> Plan:
    settings, layout = strategy.settings, explain_strategy(strategy)
    kernels = missing_kernels(facts.model.text) if facts.training else None
    warnings = tuple(dict.fromkeys(filter(None, [*plan.warnings, *strategy.warnings(), kernels])))
    plan = replace(plan, batching=strategy.layout, warnings=warnings)
    if (reason := strategy.why_not("pad")) and not facts.batch_effect:  # Which the planner has seen to.
        plan = plan.leaving_padding(reason, strategy.lays_out or plan.packing is not None)
    named = {**read_special_tokens(facts.tokenizer, facts.hub), **dict(facts.special_tokens)}
    pad, eos, unk = (named.get(f"{kind}_token") for kind in ("pad", "eos", "unk"))
    by_name = settings.pad_token not in ("auto", "eos", "unk")
    vocabulary = read_vocabulary(facts.tokenizer, facts.hub) if by_name else None

    def is_usable(token: str) -> bool:
        if vocabulary is None or (token not in vocabulary and facts.model.vocabulary is None):
            return True  # The host may add it.
        return vocabulary.get(token, inf) < (facts.model.vocabulary or inf)

    # A tokenizer's class can have special tokens that its files do not name.
    if not by_name and not (unk if settings.pad_token == "unk" else eos):
        return replace(plan, reasons=(*plan.reasons, "pad token: chosen when the tokenizer loads", *layout))
    token, reason = choose_pad_token(settings.pad_token, pad, eos, unk, is_usable)
    return replace(plan, pad_token=token, reasons=(*plan.reasons, reason, *layout))
