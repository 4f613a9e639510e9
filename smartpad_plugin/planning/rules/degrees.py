"""Refuses degrees of a host's sequence parallelism that no padding can fix."""

from collections.abc import Iterator

from ...config.facts import RunFacts
from ...errors import ConfigError
from ...hookspecs import hookimpl
from ..step_rules import uneven_world

_KEYS = {"llamafactory": "`sequence_parallel_size`", "axolotl": "`context_parallel_size`"}


@hookimpl
def smartpad_constraints(facts: RunFacts) -> None:
    degree = facts.sharding.ulysses
    if not facts.sharding.in_effect or not (problem := next(_problems(facts, degree), None)):
        return
    candidates = range(1, (facts.model.heads or facts.world_size or degree) + 1)
    valid = [str(other) for other in candidates if not any(_problems(facts, other))]
    remedy = f"Valid Ulysses degrees here: {', '.join(valid)}." if valid else "Launch another number of processes."
    kind = f"Ulysses of degree {degree}" if degree > 1 else f"context parallelism of size {facts.sharding.shards}"
    remedy += f" Change {_KEYS.get(facts.host, '`sp_size`')}, or the launcher's setting that gave this degree."
    raise ConfigError(f"{kind} cannot run: {problem}, and padding cannot fix that. {remedy}")


def _problems(facts: RunFacts, degree: int) -> Iterator[str]:
    model, sharding = facts.model, facts.sharding
    if model.heads and model.heads % degree:
        yield f"{degree} does not divide the {model.heads} attention heads"
    if model.kv_heads and model.kv_heads % degree:
        if sharding.engine == "ringmaster":
            yield f"{degree} does not divide the {model.kv_heads} KV heads"
        elif degree % model.kv_heads:
            yield f"neither of {degree} and the {model.kv_heads} KV heads divides the other"
    if uneven := uneven_world(facts.world_size, degree * sharding.ring * sharding.tensor_parallel):
        yield uneven
