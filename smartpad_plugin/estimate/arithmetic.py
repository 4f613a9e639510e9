"""Counts a model's multiplications from its config, as for a decoder like Llama."""

from ..config.dimensions import dimensions_of
from ..config.facts import RunFacts
from ..step.costs import ATTENTION_BACKWARD
from .simulate import Outcome


def work_per_token(facts: RunFacts, outcome: Outcome, recomputed: float) -> float:
    """Multiplications for each real token. For a model of unknown dimensions, only those of the layers count."""
    forward = 1 + facts.tuning.reference
    backward = 1 if facts.tuning.adapter else 2  # A frozen weight needs no gradient of its own.
    work = outcome.positions_per_step * (forward + recomputed + backward)
    if model := dimensions_of(facts):
        scores_only = facts.stage == "rm" and not facts.scores_by_position
        work *= model.in_layers(model.used_experts)
        work += outcome.scores_per_step * 2 * model.queries * model.layers * (forward + recomputed + ATTENTION_BACKWARD)
        work += outcome.logits_per_step * model.width * model.words * (forward + backward) * (not scores_only)
    return work / outcome.tokens_per_step
