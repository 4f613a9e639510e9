from smartpad_plugin import Constraint, RunFacts, hookimpl


@hookimpl
def smartpad_constraints(facts: RunFacts) -> Constraint | None:
    if not facts.training:
        return None
    return Constraint(
        multiple=96,
        reason="the block-sparse attention kernel",
        consequence="the kernel will reject the batch",
    )
