"""What FP8 kernels need of the number of tokens that enter a linear layer on one rank."""

from ...config.facts import Fp8, RunFacts
from ...errors import bad_value
from ...hookspecs import hookimpl
from ...hooktypes import Constraint

_NAMES = {"torchao": "TorchAO", "te": "Transformer Engine", "msamp": "MS-AMP"}
_IN_BLOCKS = {"mxfp8": 32, "blockwise": 128, "nvfp4": 128}
_MULTIPLES = {
    # Only the weight gradient has tokens as its inner dimension, and `gw_hp` keeps that out of FP8.
    "torchao": {"tensorwise": 16, "rowwise": 16, "rowwise_with_gw_hp": 1, **_IN_BLOCKS},
    "te": {"delayed": 16, "current": 16, **_IN_BLOCKS},
    "msamp": {"delayed": 16},
}


@hookimpl
def smartpad_constraints(facts: RunFacts) -> Constraint | None:
    if facts.fp8 is None or (multiple := tokens_multiple(facts.fp8, facts.training)) == 1:
        return None
    name = f"{_NAMES[facts.fp8.backend]} FP8 ({facts.fp8.recipe})"
    consequence = "the run will crash in an FP8 matrix multiplication on the first misaligned batch"
    return Constraint(multiple, name, applies_to="tokens_per_rank", consequence=consequence)


def tokens_multiple(fp8: Fp8, training: bool = True) -> int:
    if fp8.backend not in _MULTIPLES:
        raise bad_value("fp8_backend", fp8.backend, ", ".join(_MULTIPLES))
    recipes = _MULTIPLES[fp8.backend]
    if fp8.recipe not in recipes:
        raise bad_value("the FP8 recipe", fp8.recipe, ", ".join(recipes))
    if fp8.pads_inner_dim and fp8.recipe in ("tensorwise", "rowwise"):
        return 1
    if fp8.backend == "te" and fp8.recipe in ("delayed", "current") and not training:
        return 8
    return recipes[fp8.recipe]
