"""Counts a model's weights and multiplications from its config, as for a decoder like Llama."""

from dataclasses import dataclass

from ..config.facts import RunFacts
from ..config.values import whole_number
from .simulate import Outcome

# Attention's backward pass makes five products where its forward pass makes two.
_ATTENTION_BACKWARD = 2.5


@dataclass(frozen=True)
class Dimensions:
    layers: int
    width: int
    words: int
    queries: int
    keys: int
    """Like `queries`: the width of all heads together."""
    inner: int
    experts: int
    used_experts: int

    @property
    def attention(self) -> int:
        return 2 * (self.queries + self.keys)

    def in_layers(self, experts: int) -> int:
        return self.layers * self.width * (self.attention + 3 * self.inner * experts)


def dimensions_of(facts: RunFacts) -> Dimensions | None:
    def number(*keys: str) -> int:
        return next(filter(None, (whole_number(facts.model.text.get(key)) for key in keys)), 0)

    width, layers = number("hidden_size", "n_embd", "d_model"), number("num_hidden_layers", "n_layer", "num_layers")
    heads, words = facts.model.heads, number("vocab_size")
    if not (width and layers and heads and words):
        return None
    head = number("head_dim") or width // heads
    return Dimensions(
        layers,
        width,
        words,
        queries=head * heads,
        keys=head * (facts.model.kv_heads or heads),
        inner=number("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim") or 4 * width,
        experts=number("num_local_experts", "num_experts", "n_routed_experts") or 1,
        used_experts=number("num_experts_per_tok") or 1,
    )


def work_per_token(facts: RunFacts, outcome: Outcome, recomputed: float) -> float:
    """Multiplications for each real token. For a model of unknown dimensions, only those of the layers count."""
    forward = 1 + facts.tuning.reference
    backward = 1 if facts.tuning.adapter else 2  # A frozen weight needs no gradient of its own.
    work = outcome.positions_per_step * (forward + recomputed + backward)
    if model := dimensions_of(facts):
        scores_only = facts.stage == "rm" and not facts.scores_by_position
        work *= model.in_layers(model.used_experts)
        work += (
            outcome.scores_per_step * 2 * model.queries * model.layers * (forward + recomputed + _ATTENTION_BACKWARD)
        )
        work += outcome.logits_per_step * model.width * model.words * (forward + backward) * (not scores_only)
    return work / outcome.tokens_per_step
