"""Starts a run's decision from its config. The rules on the live trainer word their reasons by the same names."""

from dataclasses import replace

from ..config.facts import HostLayout, RunFacts
from ..config.settings import Settings
from ..errors import ConfigError
from ..families.decoders import support_of_layers
from .decision import EXACT_LAYOUTS, Decision

READS_LOGITS = "the trainer reads the model's outputs itself, for its loss or its metrics"
NEEDS_HOOKS = "a compiled model would miss the hooks that pairs, towers, recurrent layers and other losses need"
CANNOT_FORK = "layers other than attention carry a state, which cannot fork"
IN_BACKWARD = "the optimizer updates the weights within each backward pass"
GATHERS_EACH_CALL = "ZeRO-3 gathers weights at each call of a recurrent layer, and ranks would differ in their calls"
NEEDS_WHOLE_ROW = "recurrent layers need the whole sequence on one rank"

_PAIR_STAGES = ("dpo", "ipo", "orpo", "simpo", "rm")


def decide_on_config(facts: RunFacts, settings: Settings) -> Decision:
    if settings.batching == "group_by_length":
        _check_grouping(facts, settings)
    decision = _sharding(Decision(settings, pairs=facts.stage in _PAIR_STAGES), facts)
    if facts.stage == "orpo" or (facts.stage == "rm" and not facts.scores_by_position):
        decision = decision.without(READS_LOGITS, "skip")
    if settings.packing:
        shared_rows = settings.packing_strategy == "wrapped" or facts.packs_attend
        reason = "`smartpad.packing` lays out the batches"
        return decision.without(reason) if shared_rows else decision.without(reason, *EXACT_LAYOUTS, "shard")
    if keeps := _keeps_host_layout(facts, settings, decision.shards):
        return Decision(settings, degree=decision.degree).without(keeps)
    compiled = "a compiled model would compile again for each new shape" if facts.compiled else None
    few_shapes = "`length_buckets` asks for few shapes" if settings.length_buckets else None
    decision = decision.without(few_shapes, "flatten", "merge")
    has_state = support_of_layers(facts.model.text).has_state
    decision = replace(decision.without(compiled or few_shapes, "skip", "share", "shard"), compiled=facts.compiled)
    decision = decision.without(NEEDS_HOOKS if compiled and (decision.pairs or has_state) else None, "merge")
    decision = decision.without(CANNOT_FORK if has_state else None, "share")
    if facts.own_order and not decision.shards:
        decision = replace(decision, left_alone=f"{facts.own_order} orders the samples")
    return _under_tiling(decision, facts).without(
        facts.fixed_buffers and f"{facts.fixed_buffers} sizes its buffers for a micro-batch", "merge"
    )


def takes_no_boundaries(attention: str) -> str:
    return f"attention by {attention} cannot be given boundaries"


def uneven_world(world_size: int | None, degree: int) -> str | None:
    uneven = world_size and world_size % degree
    return f"a world size of {world_size} does not split into groups of {degree}" if uneven else None


def _sharding(decision: Decision, facts: RunFacts) -> Decision:
    sharding = facts.sharding
    if sharding.in_effect or sharding.shards == 1:
        return decision
    ring = "`sequence_parallel_mode` names a ring, and smartpad has only Ulysses" if sharding.ring > 1 else None
    state = NEEDS_WHOLE_ROW if support_of_layers(facts.model.text).has_state else None
    reason = ring or state or uneven_world(facts.world_size, sharding.shards)
    return replace(decision, degree=sharding.shards).without(reason, "shard")


def _under_tiling(decision: Decision, facts: RunFacts) -> Decision:
    if (tiling := facts.tiling) is None:
        return decision
    if facts.tiles() > 1:
        decision = decision.without(f"{tiling.key} may give a pass of several rows a wrong gradient", "regroup")
    budget = decision.settings.tokens_per_pass
    samples = facts.micro_batch * (2 if facts.stage in _PAIR_STAGES else 1)
    longer = facts.tiles(samples, budget if isinstance(budget, int) else 0) > facts.tiles()
    reason = f"{tiling.key} would cut a long flat row into more tiles than are aligned for FP8"
    return decision.without(reason if facts.fp8 and longer else None, "flatten")


def _keeps_host_layout(facts: RunFacts, settings: Settings, shards: bool) -> str | None:
    # Pretraining's blocks are plain rows of text, each of which can stand as one sample.
    if facts.host_layout and not (shards and facts.stage == "pt" and facts.host_layout == HostLayout.PACKING):
        return f"{facts.host_layout} lays out the batches"
    if facts.sharding.in_effect:
        return "the host shards the sequences, so the probe cannot check another layout"
    if facts.stage == "kto":
        return "KTO estimates its KL term within each micro-batch"
    if facts.batch_effect:
        return f"{facts.batch_effect} makes the loss depend on the layout"
    return "`padding_side: left` asks for padded rows" if settings.padding_side == "left" else None


def _check_grouping(facts: RunFacts, settings: Settings) -> None:
    if other := "`smartpad.packing`" if settings.packing else facts.host_layout or facts.own_order:
        raise ConfigError(f"`smartpad.batching: group_by_length` cannot work with {other}. Turn one of the two off.")
