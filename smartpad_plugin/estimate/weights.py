"""Counts what a run holds on each GPU whatever its samples are: weights, gradients and the optimizer's state."""

from dataclasses import dataclass

from ..config.dimensions import Dimensions
from ..config.facts import RunFacts
from ..config.tuning import Adapter, state_bytes

_FLOAT32 = 4
# DeepSpeed's buckets, at its default sizes.
_BUCKET_NUMBERS = 10**9


@dataclass(frozen=True)
class Weights:
    """In bytes, on one GPU."""

    resting: float
    """Between two steps."""
    state: float
    """The optimizer's part of that."""
    gradients: float
    copies: float
    """What autocast makes of the weights, and keeps during a forward pass."""
    at_output: float
    """What the loss adds: the output layer's gradient, and its weights if they are gathered."""
    in_layers: float
    """What it adds while a layer runs: its weights dequantised, cast or gathered."""
    in_update: float
    """What the optimizer's step adds."""
    trained: float
    """The number of weights that this GPU updates."""


def weights_of(facts: RunFacts, model: Dimensions) -> Weights:
    tuning, zero, ranks = facts.tuning, facts.tuning.zero, facts.ranks
    table, in_layers, narrow = model.words * model.width, model.in_layers(model.experts), tuning.activation_bytes
    tables = 1 if facts.model.is_tied else 2
    size: float  # Of a weight that trains.
    if adapter := tuning.adapter:
        whole = [name for name in ("embed_tokens", "lm_head") if name in adapter.whole]
        in_experts = (in_layers - model.in_layers(0)) * (model.experts > 1 and not tuning.quantises_experts)
        frozen = (in_layers - in_experts) * tuning.weight_bytes
        frozen += (in_experts + tables * table) * max(tuning.weight_bytes, narrow)
        trained, size, trains_output = _in_adapters(adapter, model) + len(whole) * table, _FLOAT32, "lm_head" in whole
    else:
        trained, size, trains_output = in_layers + tables * table, tuning.weight_bytes, True
        frozen = trained * narrow * tuning.reference
    # DeepSpeed computes on weights in 16 bits, and FSDP on a copy in 16 bits. Both update weights in float32.
    size = narrow if zero.deepspeed else _FLOAT32 if zero.stage else size
    in_output, cast = _FLOAT32 if tuning.wide_tables else size, trained * (size > narrow and zero.stage < 3)
    if tuning.wide_tables and not zero.stage:
        size, cast = size + (_FLOAT32 - size) * tables * table / trained, table
    state = (
        _FLOAT32 + state_bytes(tuning.optimizer, _FLOAT32) if zero.deepspeed else state_bytes(tuning.optimizer, size)
    )

    updated = trained / (ranks if zero.stage >= 1 else 1)
    gradients = trained * size / (ranks if zero.stage >= 2 else 1)
    resting = (frozen + trained * size) / (ranks if zero.stage == 3 else 1) + updated * state
    layer, gathers = in_layers / model.layers, zero.stage == 3
    if zero.deepspeed:
        resting += min(2 * trained, _BUCKET_NUMBERS) * size
    elif ranks > 1 and not zero.stage:  # DDP's buckets.
        resting += gradients
    return Weights(
        resting,
        updated * state,
        gradients,
        copies=cast * narrow,
        # A sum in float32 over the chunks, and then the gradient in the weight's own type.
        at_output=table * (trains_output * (_FLOAT32 + in_output * (in_output < _FLOAT32)) + gathers * 2 * narrow),
        in_layers=layer * narrow * (3 if gathers else tuning.weight_bytes != narrow),
        in_update=updated * (_FLOAT32 if zero.deepspeed else size * (tuning.optimizer == "adamw_torch")),
        trained=updated,
    )


def _in_adapters(adapter: Adapter, model: Dimensions) -> float:
    """Without a target that is known, all linear layers have one."""
    width, is_dense = model.width, model.experts == 1
    sides = dict.fromkeys(("q_proj", "o_proj"), width + model.queries)
    sides |= dict.fromkeys(("k_proj", "v_proj"), width + model.keys)
    sides |= dict.fromkeys(("gate_proj", "up_proj", "down_proj"), (width + model.inner) * is_dense)
    joined = {"qkv_proj": width + model.queries + 2 * model.keys, "gate_up_proj": (width + 2 * model.inner) * is_dense}
    named = [size for name, size in (sides | joined).items() if name in adapter.targets]
    in_experts = adapter.on_experts * model.experts * (2 * width + 3 * model.inner)
    return model.layers * adapter.rank * (sum(named or sides.values()) + in_experts)
