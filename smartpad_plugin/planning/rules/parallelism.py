"""What sequence and context parallelism need of the padded length."""

from collections.abc import Iterator

from ...config.facts import RunFacts
from ...hookspecs import hookimpl
from ...hooktypes import Constraint

_FLEX_BLOCK = 128
_UNEVEN = "the run will crash on the first batch that does not split evenly"
_UNBALANCED = "the run will crash, or turn balancing off without a word"


@hookimpl
def smartpad_constraints(facts: RunFacts) -> Iterator[Constraint]:
    sharding, ring = facts.sharding, facts.sharding.ring
    splits = {
        "Ulysses sequence parallelism": sharding.ulysses,
        "ring context parallelism": ring,
        "tensor parallelism with a sharded sequence": sharding.tensor_parallel,
    }
    if names := [f"{name} of degree {size}" for name, size in splits.items() if size > 1]:
        yield Constraint(sharding.shards, " with ".join(names), consequence=_UNEVEN)
    if ring > 1 and sharding.balanced_ring:
        yield Constraint(2 * ring, f"load balancing in a ring of {ring}", consequence=_UNBALANCED)
    if ring > 1 and sharding.flex_attention:
        yield Constraint(_FLEX_BLOCK * ring, f"flex attention in a ring of {ring}", consequence=_UNEVEN)
