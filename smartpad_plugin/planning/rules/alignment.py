"""The soft rules that every run has: head alignment, and the 8 that 16-bit tensor cores work best with."""

from collections.abc import Iterator

from ...config.facts import RunFacts
from ...config.settings import Settings
from ...hookspecs import hookimpl
from ...hooktypes import Constraint


@hookimpl
def smartpad_constraints(facts: RunFacts, settings: Settings) -> Iterator[Constraint]:
    if settings.head_alignment and facts.model.heads is not None:
        # A convention that no kernel needs, so it gives way at the length limit.
        yield Constraint(facts.model.heads, "head alignment", applies_to="minimum", hard=False)
    slower = "matrix multiplications may be slower"
    yield Constraint(8, "tensor-core alignment", applies_to="tokens_per_rank", hard=False, consequence=slower)
