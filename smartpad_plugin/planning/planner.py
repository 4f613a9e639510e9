"""Combines the plugins' constraints into a plan."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import lcm

import pluggy

from ..config.facts import RunFacts
from ..config.settings import Settings
from ..errors import ConfigError, PluginError, SmartPadError
from ..hooktypes import Constraint
from ..plugins import create_manager, each_plugin
from . import explain
from .info import RunInfo
from .packing import choose_packing, explain_packing, packing_warnings
from .plan import Plan
from .rounding import Rounding, round_up
from .side import choose_side
from .step_rules import choose_strategy


def make_plan(facts: RunFacts, settings: Settings, manager: pluggy.PluginManager | None = None) -> Plan:
    """Decide how to pad, or raise ConfigError for a run that cannot work."""
    if not settings.enabled:
        reason = "smartpad is switched off: the host pads by itself"
        return Plan(enabled=False, reasons=(reason,), warnings=facts.warnings)
    constraints = tuple(_collect(manager or create_manager(), facts, settings))
    shards = facts.sharding.shards
    base, multiple = combine(constraints, shards)
    hard: int | None = lcm(shards, *(rule.on_sequence(shards) for rule in constraints if rule.hard))
    reasons = [explain.heads(facts.model), *(explain.rule(rule, shards) for rule in constraints)]
    warnings = list(facts.warnings)

    manual = settings.pad_to_multiple_of
    if manual == "auto":
        reasons.append(explain.automatic(base, multiple))
    else:
        reasons.append(explain.manual(manual, multiple))
        for rule in _broken(constraints, manual, shards):
            warning = explain.broken(rule, manual, shards, instead=round_up(manual, base))
            if rule.hard and settings.strict:
                raise ConfigError(f"{warning} (`smartpad.strict` makes this an error.)")
            warnings.append(warning)
        base, multiple, hard = manual, manual, None

    rounding = Rounding(multiple, base, facts.max_length, facts.model.learned_positions, hard_multiple=hard)
    rounding = _within_limits(replace(rounding, host_multiple=facts.host_multiple), facts)
    reasons.extend(explain.limits(rounding))
    side = choose_side(facts, settings)
    strategy = choose_strategy(RunInfo.certain(facts, settings)).checked()
    warnings.extend(strategy.warnings())
    if settings.batching in explain.GROUPING_WARNINGS:
        warnings.append(explain.GROUPING_WARNINGS[settings.batching])
    packing = choose_packing(facts, settings, rounding)
    reasons.extend(explain_packing(packing, facts))
    warnings.extend(packing_warnings(packing, facts))
    plan = Plan(rounding=rounding, batching=strategy.layout, padding_side=side, packing=packing)
    plan = replace(plan, constraints=constraints, reasons=tuple(reasons), warnings=tuple(warnings))
    seen = strategy.why_not("pad")
    return plan.leaving_padding(seen, packing is not None) if seen else plan


def combine(constraints: Sequence[Constraint], shards: int) -> tuple[int, int]:
    """Return `base`, which holds even at the length limit, and the multiple that also meets the soft rules."""
    divisors = [rule for rule in constraints if rule.applies_to != "minimum"]
    firm = [rule for rule in divisors if rule.hard or rule.applies_to == "tokens_per_rank"]
    base = lcm(shards, *(rule.on_sequence(shards) for rule in firm))
    step = lcm(base, *(rule.on_sequence(shards) for rule in divisors))
    floor = max((rule.multiple for rule in constraints if rule.applies_to == "minimum"), default=1)
    return base, round_up(floor, step)


def _collect(manager: pluggy.PluginManager, facts: RunFacts, settings: Settings) -> Iterator[Constraint]:
    for name, hook in each_plugin(manager, "smartpad_constraints"):
        try:
            for result in hook(facts=facts, settings=settings):
                for item in result if isinstance(result, Iterable) else [result]:
                    if not isinstance(item, Constraint):
                        raise TypeError(f"it returned {item!r}, which is no Constraint")
                    yield item
        except ConfigError:
            raise
        except Exception as error:
            cause = error.args[0] if isinstance(error, SmartPadError) else f"{error}."
            raise PluginError(f"the plugin {name!r} failed in smartpad_constraints: {cause}") from error


def _broken(constraints: Sequence[Constraint], manual: int, shards: int) -> Iterator[Constraint]:
    for rule in constraints:
        if rule.hard:
            if manual % rule.on_sequence(shards):
                yield rule
        # Whoever turns rounding off has chosen to do without the soft rules.
        elif rule.applies_to != "minimum" and manual > 1 and manual % rule.multiple:
            yield rule


def _within_limits(rounding: Rounding, facts: RunFacts) -> Rounding:
    if facts.max_length is None:
        return rounding
    # Padding the longest possible sample now raises before weights load if the model cannot hold it.
    rounding.length(min(facts.max_length, rounding.learned_positions or facts.max_length))
    return replace(rounding, fixed=rounding.length(facts.max_length)) if facts.pad_to_max_length else rounding
