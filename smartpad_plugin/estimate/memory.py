"""Estimates a run's memory from the model's config, for a decoder like Llama. Training measures it instead."""

from typing import Any

from ..config.dimensions import Dimensions, dimensions_of
from ..config.facts import RunFacts
from ..planning.strategy import Strategy
from ..step.costs import Costs, rates_of
from ..step.ladder import ladder_of
from ..step.memory import Load
from ..step.planner import Planner
from .simulate import Outcome

# Of the layers' weights, at a rank of about 16.
_ADAPTER_SHARE = 0.005


def memory_forecast(facts: RunFacts, strategy: Strategy, outcome: Outcome, longest: int) -> dict[str, Any] | None:
    """`longest` has the tokens of the longest sample, or of the host's largest micro-batch where none is split."""
    if not (strategy.uses("measure") and (model := dimensions_of(facts))):
        return None
    tuning, uses, checkpoints = facts.tuning, strategy.uses, facts.expected.model.checkpointing != "off"
    kept_by_host = 0 if checkpoints else model.layers
    ladder = ladder_of(model.layers, kept_by_host, uses("keep"), uses("recompute"), uses("tile"), uses("offload"))
    rates = rates_of("cuda", None, tuning.activation_bytes)
    costs = Costs(model, rates, tuning.activation_bytes, tuning.weight_bytes, tuning.adapter, tuning.reference)
    resting, ranks = _resting_bytes(facts, model), facts.world_size or 1
    per_step, per_pass = (
        outcome.positions_per_step / ranks,
        outcome.positions_per_step / ranks / outcome.passes_per_step,
    )
    per_sample = outcome.positions_per_step / outcome.samples_per_step if uses("merge") else per_pass

    def load(positions: float, samples: int = 1) -> Load:
        share, chunked = positions / outcome.positions_per_step, uses("skip") and not strategy.pairs
        attended, logits = share * outcome.scores_per_step, int(share * outcome.logits_per_step)
        return Load({}, int(positions), attended, logits, chunked, samples=samples, size=int(positions))

    def cut(budget: int) -> list[Load]:
        """As if all samples were equally long."""
        samples = max(int(budget / per_sample), 1)
        passes = max(-int(-per_step // (samples * per_sample)), 1)
        return [load(per_step / passes, samples)] * passes

    limit, needed = (
        strategy.settings.memory_limit,
        int(resting + costs.peaks(load(longest), ladder, True)[ladder.lowest]),
    )
    what = f"the longest sample, of {longest:,} tokens," if uses("merge") else "the largest micro-batch"
    summary = f"By the model's config, {what} needs about {needed / 1e9:.3g} GB, weights and optimizer included."
    found = {"limit": None, "longest_bytes": needed, "longest_fits": None, "recomputed_share": float(checkpoints)}
    if limit == "auto":
        keeping = resting + costs.peaks(load(per_pass), ladder, True)[ladder.highest]
        whole = f" To recompute nothing, a pass needs about {keeping / 1e9:.3g} GB." * uses("keep")
        return found | {"summary": f"{summary}{whole} Set `smartpad.memory_limit` to plan for a GPU."}
    planner = Planner(costs, ladder, limit - resting, limit - resting, int(per_pass), trusts_estimates=True)
    typical = cut(planner.fastest_budget(cut, int(per_step)))[0] if uses("merge") else load(per_pass)
    share, fits = 1 - ladder.saves(planner.choose(typical).rung).kept / model.layers, needed <= limit
    verdict = f"That fits, and about {share:.0%} of the layers' work is recomputed."
    verdict = verdict if fits else f"That does not fit `memory_limit`: lower {facts.length_key}."
    return found | {"limit": limit, "longest_fits": fits, "recomputed_share": share, "summary": f"{summary} {verdict}"}


def _resting_bytes(facts: RunFacts, model: Dimensions) -> float:
    """Weights, gradients and the optimizer's state, on one rank."""
    tuning, in_layers = facts.tuning, model.in_layers(model.experts)
    in_tables = model.words * model.width * (1 if facts.model.text.get("tie_word_embeddings") else 2)
    states = 0 if "sgd" in tuning.optimizer else 0.5 if "8bit" in tuning.optimizer else 2
    trained = 4 * _ADAPTER_SHARE * in_layers if tuning.adapter else tuning.weight_bytes * (in_layers + in_tables)
    weights = in_layers * tuning.weight_bytes + in_tables * max(tuning.weight_bytes, 2)
    reference = tuning.reference and not tuning.adapter
    resting = weights * (1 + reference) + trained * (1 + states + tuning.adapter)
    return resting / ((facts.world_size or 1) if facts.zero_3 or tuning.sharded else 1)
