"""Estimates a run's memory from the model's config, for a decoder like Llama. Training measures it instead."""

from dataclasses import dataclass
from typing import Any

from ..config.facts import RunFacts
from ..planning.strategy import Strategy
from ..step.budget import FILLS_A_GPU
from .arithmetic import dimensions_of
from .simulate import Outcome

# Of the layers' weights, at a rank of about 16.
_ADAPTER_SHARE = 0.005
_LOGIT_BYTES, _CHUNKED_LOGIT_BYTES, _MOST_CHUNK_BYTES = 12, 8, 1.5e9


@dataclass(frozen=True)
class _Sizes:
    """In bytes."""

    resting: float
    """Weights, gradients and the optimizer's state, on one rank."""
    layers: int
    state: float
    """Of a position, between layers."""
    kept: float
    """Of a position, within one layer."""
    words: int

    def of_pass(self, positions: float, logits: float, chunked: bool, kept: int) -> float:
        output = logits * self.words * (_CHUNKED_LOGIT_BYTES if chunked else _LOGIT_BYTES)
        output = min(output, _MOST_CHUNK_BYTES) if chunked else output
        held = positions * (kept * self.kept + (self.layers - kept + 4) * self.state)
        # The backward pass of a layer, which is recomputed unless it was kept.
        return self.resting + held + max(output, positions * self.kept * (0.3 if kept else 1.3))


def memory_forecast(facts: RunFacts, strategy: Strategy, outcome: Outcome, longest: int) -> dict[str, Any] | None:
    """`longest` has the tokens of the longest sample, or of the host's largest micro-batch where none is split."""
    if not (strategy.uses("measure") and (sizes := _sizes(facts))):
        return None
    checkpoints = facts.expected.model.checkpointing != "off"
    host, chunked = 0 if checkpoints else sizes.layers, strategy.uses("skip") and not strategy.pairs
    fewest, most = 0 if strategy.uses("recompute") else host, sizes.layers if strategy.uses("keep") else host
    labelled = outcome.logits_per_step / outcome.positions_per_step

    def needs(positions: float, kept: int) -> float:
        return sizes.of_pass(positions, positions * labelled, chunked, kept)

    limit, needed = strategy.settings.memory_limit, int(needs(longest, fewest))
    size = outcome.positions_per_step / outcome.passes_per_step / (facts.world_size or 1)
    what = f"the longest sample, of {longest:,} tokens," if strategy.uses("merge") else "the largest micro-batch"
    summary = f"By the model's config, {what} needs about {needed / 1e9:.3g} GB, weights and optimizer included."
    found = {"limit": None, "longest_bytes": needed, "longest_fits": None, "recomputed_share": float(checkpoints)}
    if limit == "auto":
        whole = f" To recompute nothing, a pass needs about {needs(size, most) / 1e9:.3g} GB." * strategy.uses("keep")
        return found | {"summary": f"{summary}{whole} Set `smartpad.memory_limit` to plan for a GPU."}
    while strategy.uses("merge") and size > 1 and needs(size, most if size > FILLS_A_GPU else fewest) > limit:
        size *= 0.9
    kept = max((count for count in range(fewest, most + 1) if needs(size, count) <= limit), default=fewest)
    share, fits = 1 - kept / sizes.layers, needed <= limit
    verdict = f"That fits, and about {share:.0%} of the layers' work is recomputed."
    verdict = verdict if fits else f"That does not fit `memory_limit`: lower {facts.length_key}."
    return found | {"limit": limit, "longest_fits": fits, "recomputed_share": share, "summary": f"{summary} {verdict}"}


def _sizes(facts: RunFacts) -> _Sizes | None:
    if (model := dimensions_of(facts)) is None:
        return None
    tuning, width, in_layers = facts.tuning, model.width, model.in_layers(model.experts)
    in_tables = model.words * width * (1 if facts.model.text.get("tie_word_embeddings") else 2)
    states = 0 if "sgd" in tuning.optimizer else 0.5 if "8bit" in tuning.optimizer else 2
    trained = 4 * _ADAPTER_SHARE * in_layers if tuning.adapter else tuning.weight_bytes * (in_layers + in_tables)
    weights = in_layers * tuning.weight_bytes + in_tables * max(tuning.weight_bytes, 2)
    reference = tuning.reference and not tuning.adapter
    resting = weights * (1 + reference) + trained * (1 + states + tuning.adapter)
    resting /= (facts.world_size or 1) if facts.zero_3 or tuning.sharded else 1
    # Two norms keep their input in float32. Adapters keep each of their inputs again.
    numbers = 4 * width + model.attention + 4 * model.inner * model.used_experts + (2 * width) * tuning.adapter
    kept = 8 * width + numbers * tuning.activation_bytes
    return _Sizes(resting, model.layers, width * tuning.activation_bytes, kept, model.words)
