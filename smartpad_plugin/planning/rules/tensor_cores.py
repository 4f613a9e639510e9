"""The minimum of 8, which 16-bit tensor cores work best with."""

from ...hookspecs import hookimpl
from ...hooktypes import Constraint


@hookimpl
def smartpad_constraints() -> Constraint:
    return Constraint(
        8,
        "tensor-core alignment",
        applies_to="tokens_per_rank",
        hard=False,
        consequence="matrix multiplications may be slower",
    )
