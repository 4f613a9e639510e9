"""A model's sizes from its config, as for a decoder like Llama."""

from dataclasses import dataclass

from .facts import RunFacts
from .values import whole_number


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
    head: int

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
        head=head,
    )
