"""Predicts from a model's files what a run decides only once it has loaded them."""

from dataclasses import replace
from math import inf

from ..config.facts import RunFacts
from ..config.settings import Settings
from ..config.tokenizer import read_special_tokens, read_vocabulary
from ..families.decoders import support_of_layers
from ..families.towers import TOWERS
from ..planning.decision import Decision
from ..planning.pad_token import choose_pad_token
from ..planning.plan import Plan
from ..planning.rounding import round_up
from ..planning.step_rules import decide


def expected_decision(facts: RunFacts, settings: Settings) -> Decision:
    """The decision that training makes, if the probe finds nothing."""
    model, (known,) = facts.model, facts.expected.models
    towers, support = bool(model.with_towers), support_of_layers(model.text)
    remote = "the `forward` in the model's repository" if facts.expected.trusts_remote_code and model.has_code else None
    known = replace(
        known,
        unrecognised_code=known.unrecognised_code or remote,
        config=model.text,
        support=support,
        zero_3=facts.zero_3,
        towers=towers,
    )
    longest = facts.max_length and round_up(facts.max_length, facts.host_multiple)
    decision = decide(facts, settings, replace(facts.expected, models=(known,), longest=longest))
    if model.with_towers not in (None, *TOWERS) and facts.gets_media:  # Training finds this in its first batch.
        return decision.without(f"the batches hold inputs for the towers of {model.with_towers}, which is not built in")
    return decision


def doubts(decision: Decision, facts: RunFacts, with_data: bool) -> str:
    """What only training can tell."""
    if not ((decision.makes_passes or decision.unpads) and facts.training):
        return ""
    if not facts.model.text:
        return "The model's config could not be read. Audio models, remote code and some other families gain nothing."
    if decision.fixes_sizes and not with_data:
        return "Under `torch_compile` this depends on the samples' lengths, which `--data` reads."
    return "Before its first step, the run checks on the model that this keeps the loss."


def with_expectations(plan: Plan, facts: RunFacts, decision: Decision) -> Plan:
    settings, layout = decision.settings, decision.explain()
    warnings = tuple(dict.fromkeys([*plan.warnings, *decision.warnings()]))
    plan = replace(plan, batching=decision.layout, warnings=warnings)
    if (reason := decision.declined.get("pad")) and not facts.batch_effect:  # Which the planner has seen to.
        plan = plan.leaving_padding(reason, decision.lays_out or plan.packing is not None)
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
