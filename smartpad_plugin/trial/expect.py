"""Predicts from a model's files what a run decides only once it has loaded them."""

from dataclasses import replace
from math import inf

from ..config.facts import RunFacts
from ..config.settings import Settings
from ..config.tokenizer import read_special_tokens, read_vocabulary
from ..planning.decision import decide_on_config
from ..planning.pad_token import SpecialTokens, choose_pad_token
from ..planning.plan import Plan


def with_expectations(plan: Plan, facts: RunFacts, settings: Settings) -> Plan:
    layout = decide_on_config(facts, settings).explain()
    named = {**read_special_tokens(facts.tokenizer, facts.hub), **dict(facts.special_tokens)}
    special = SpecialTokens(*(named.get(f"{kind}_token") for kind in ("pad", "eos", "unk")))
    by_name = settings.pad_token not in ("auto", "eos", "unk")
    vocabulary = read_vocabulary(facts.tokenizer, facts.hub) if by_name else None

    def is_usable(token: str) -> bool:
        if vocabulary is None or (token not in vocabulary and facts.model.vocabulary is None):
            return True  # The host may add it.
        return vocabulary.get(token, inf) < (facts.model.vocabulary or inf)

    # A tokenizer's class can have special tokens that its files do not name.
    if not by_name and not (special.unk if settings.pad_token == "unk" else special.eos):
        return replace(plan, reasons=(*plan.reasons, "pad token: chosen when the tokenizer loads", *layout))
    token, reason = choose_pad_token(settings.pad_token, special, is_usable)
    return replace(plan, pad_token=token, reasons=(*plan.reasons, reason, *layout))
