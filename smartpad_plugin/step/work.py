"""Counts a model's multiplications from its config, as for a decoder like Llama."""

from typing import NamedTuple

from ..config.dimensions import dimensions_of
from ..config.facts import RunFacts
from .costs import ATTENTION_BACKWARD


class Computed(NamedTuple):
    positions: float
    """In the layers."""
    recomputed: float
    """The share of the layers that compute them twice."""
    logits: float
    """The positions that the output layer reads."""
    scores: float = 0
    """The pairs of a query and a key, in one head."""


def multiplications(facts: RunFacts, computed: Computed) -> float:
    """For a model of unknown dimensions, this counts the layers' sweeps over a position."""
    forward = 1 + facts.tuning.reference
    backward = 1 if facts.tuning.adapter else 2  # A frozen weight needs no gradient of its own.
    work = computed.positions * (forward + computed.recomputed + backward)
    if model := dimensions_of(facts):
        work *= model.in_layers(model.used_experts)
        work += (
            computed.scores * 2 * model.queries * model.layers * (forward + computed.recomputed + ATTENTION_BACKWARD)
        )
        work += computed.logits * model.width * model.words * (forward + backward) * facts.makes_logits
    return work
