"""Head alignment: a convention that no kernel needs, so it gives way at the length limit."""

from ...config.facts import RunFacts
from ...config.settings import Settings
from ...hookspecs import hookimpl
from ...hooktypes import Constraint


@hookimpl
def smartpad_constraints(facts: RunFacts, settings: Settings) -> Constraint | None:
    if not settings.head_alignment or facts.model.heads is None:
        return None
    return Constraint(facts.model.heads, "head alignment", applies_to="minimum", hard=False)
