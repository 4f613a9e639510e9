"""A model's sizes from its config, as for a decoder like Llama."""

import re
from dataclasses import dataclass

from .facts import RunFacts
from .values import whole_number

# Families that normalise only a layer's two inputs. The others are taken to normalise queries and keys too.
_TWO_NORMS = re.compile(r"llama|mistral|ministral3?|mixtral|qwen2.*|phi3?|gemma|granite.*|smollm3|None")
_FOUR_NORMS = re.compile(r"gemma[2-9].*|glm4")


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
    more_norms: int = 0
    """The width of what a layer normalises, beyond its two inputs."""

    @property
    def normalised(self) -> int:
        return 2 * self.width + self.more_norms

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
    queries, keys, kind = head * heads, head * (facts.model.kv_heads or heads), str(facts.model.text.get("model_type"))
    more_norms = 0 if _TWO_NORMS.fullmatch(kind) else queries + keys + 2 * width * bool(_FOUR_NORMS.fullmatch(kind))
    return Dimensions(
        layers,
        width,
        words,
        queries,
        keys,
        inner=number("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim") or 4 * width,
        experts=number("num_local_experts", "num_experts", "n_routed_experts") or 1,
        used_experts=number("num_experts_per_tok") or 1,
        head=head,
        more_norms=more_norms,
    )
