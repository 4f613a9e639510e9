"""What a language model's config rules out. It is a plain mapping here, so that `smartpad plan` can ask too."""

from collections.abc import Iterator, Mapping
from typing import Any

from .reach import chooses_keys, unprobed

BALANCE_LOSS = "the router's balance loss is computed over each micro-batch"
_EXPERT_CAPACITY = ("expert_capacity", "capacity_factor", "moe_capacity_factor")


def batch_effect_in(config: Mapping[str, Any], longest: int | None) -> str | None:
    """Why a sample's loss depends on its micro-batch. `longest` is the run's longest padded row, if that is known."""
    return next(_batch_effects(config, longest), None)


def needs_rows_in(config: Mapping[str, Any], longest: int | None) -> str | None:
    return chunks_in(config) or unprobed(config, longest)


def chunks_in(config: Mapping[str, Any]) -> str | None:
    return (
        "chunked attention counts its chunks from the start of the row" if config.get("attention_chunk_size") else None
    )


def _batch_effects(config: Mapping[str, Any], longest: int | None) -> Iterator[str]:
    if (config.get("output_router_logits") and config.get("router_aux_loss_coef", 1)) or config.get("aux_loss_alpha"):
        yield BALANCE_LOSS
    if any(map(config.get, _EXPERT_CAPACITY)):
        yield "the experts' capacity depends on the micro-batch"
    if chooses := chooses_keys(config, longest):
        yield chooses
    given = config.get("rope_parameters") or config.get("rope_scaling")
    for rope in (each for each in (given, *getattr(given, "values", tuple)()) if isinstance(each, Mapping)):
        if (kind := rope.get("rope_type", rope.get("type"))) in ("dynamic", "longrope", "su"):
            original = rope.get("original_max_position_embeddings") or config.get("original_max_position_embeddings")
            threshold = config.get("max_position_embeddings") if kind == "dynamic" else original
            if longest is None or not isinstance(threshold, int) or longest > threshold:
                yield f"{kind} RoPE scales with the longest row of a micro-batch"
