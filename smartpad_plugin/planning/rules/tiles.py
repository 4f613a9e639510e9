"""What an MLP that runs tile by tile needs of the length. Each tile is a matrix multiplication of its own."""

from ...config.facts import RunFacts
from ...config.settings import Settings
from ...hookspecs import hookimpl
from ...hooktypes import Constraint
from .fp8 import tokens_multiple

# Where the length decides the count, no practical multiple suits every count. This one suits 1, 2 and 4.
_MOST_FORESEEN = 4


@hookimpl
def smartpad_constraints(facts: RunFacts, settings: Settings) -> Constraint | None:
    if facts.tiling is None:
        return None
    tiles = facts.tiles_of_micro_batch(settings.packing)
    if facts.tiling.count is None and tiles > 2:
        tiles = _MOST_FORESEEN
    if tiles == 1:
        return None
    name = f"{facts.tiling.key} in {tiles} tiles"
    if facts.fp8 and (tokens := tokens_multiple(facts.fp8, facts.training)) > 1:
        consequence = "the run will crash in an FP8 matrix multiplication on the first misaligned tile"
        return Constraint(tiles * tokens, f"FP8 under {name}", applies_to="tokens_per_rank", consequence=consequence)
    consequence = "a short row may give fewer tiles, and DeepSpeed would wait for the last one's gradient"
    return Constraint(tiles, name, applies_to="tokens_per_rank", hard=False, consequence=consequence)
