"""The rules: what may not be done to a run's steps, and why. They hold what the probe cannot see."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ..config.trainer import ModelInfo
from ..errors import ConfigError
from .info import RunInfo
from .packing import keeps_samples_apart
from .reach import scales_with_rows, unprobed
from .strategy import BATCHING, CHECKPOINTING, FLATTENING, OWN_PASSES, Feature, Strategy

Rule = tuple[str, Sequence[Feature]]
"""A reason, and the features that it rules out."""

UNVOUCHED = "the loss may read padding, unless `batching: flatten` says that it does not"
NO_CHECKPOINTING = "gradient checkpointing is off"
UNKNOWN_HOOK = "may change the training, unless `read_only` or `smartpad.read_only_hooks` says that it only watches"

_SEES_PADDING: tuple[Feature, ...] = (*BATCHING, "pad")
_AS_THE_HOST: tuple[Feature, ...] = (*_SEES_PADDING, *CHECKPOINTING, "probe")
_ONLY_WITHIN_CALLS: tuple[Feature, ...] = (*OWN_PASSES, "skip")

_NEEDS_HOOKS = "under `torch_compile`, smartpad joins samples only for a plain text model with its own loss"
_RECOMPILES = "a compiled model would compile again for each new shape"
_BALANCE_LOSS = "the router's balance loss is computed over each micro-batch"
_NO_INTERFACE = "the model does not use transformers' attention interface"
_OWN_LOOP = "PPO's trainer has a loop of its own"
_EXPERT_CAPACITY = ("expert_capacity", "capacity_factor", "moe_capacity_factor")
_ATTENTION_DROPOUT = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")
_OTHER_KINDS = {
    "not transformers": "the model is not a transformers model",
    "prompt learning": "the adapter adds its own tokens row by row",
    "encoder-decoder": "the model has an encoder and a decoder",
}


def choose_strategy(info: RunInfo) -> Strategy:
    settings, facts = info.settings, info.facts
    other = "`smartpad.packing`" if settings.packing else facts.host_layout or facts.own_order
    other = other or (facts.fixed_order if settings.batching == "group_by_prefix" else None)
    if settings.batching.startswith("group_by") and other:
        raise ConfigError(
            f"`smartpad.batching: {settings.batching}` cannot work with {other}. Turn one of the two off."
        )
    strategy = Strategy(
        settings,
        pairs=info.loss.unit == "pair",
        degree=1 if facts.sharding.in_effect else facts.sharding.shards,
        packed=settings.packing or facts.host_packs,
        isolates=settings.packing and keeps_samples_apart(facts, settings),
    )
    strategy = _applied(strategy, _for_torch(info), _for_layouts(info), _for_sharding(info, strategy.degree))
    if "flatten" not in strategy.ruled_out:
        strategy = replace(strategy, compiled=facts.compiled)
    of_models = (rule for model in info.models for rule in _for_model(model, info, strategy))
    strategy = _applied(strategy, _for_shapes(info, strategy), _for_trainer(info, strategy), of_models)
    return _applied(strategy, _for_calls(info) if strategy.uses("call") else (), _for_memory(info), _for_fusing(info))


def uneven_world(world_size: int | None, degree: int) -> str | None:
    uneven = world_size and world_size % degree
    return f"a world size of {world_size} does not split into groups of {degree}" if uneven else None


def _applied(strategy: Strategy, *groups: Iterable[Rule]) -> Strategy:
    for rules in groups:
        for reason, features in rules:
            strategy = strategy.without(reason, *features)
    return strategy


def _for_torch(info: RunInfo) -> Iterator[Rule]:
    """Older ones cannot tell what memory a GPU has free, or run a compiled model without its compiler."""
    if (torch := info.trainer.torch) and torch.release < (2, 6):
        reason = f"all but the alignment needs torch 2.6 or later, and {torch.base_version} is installed"
        yield reason, [*BATCHING, "measure", "fuse"]
        if info.facts.compiled:
            yield reason, ["probe", "isolate"]


def _for_layouts(info: RunInfo) -> Iterator[Rule]:
    settings, facts = info.settings, info.facts
    packs_stay = facts.host_packs and (info.loss.unit == "pair" or facts.compiled)
    keeps_layout = not settings.packing and (facts.keeps_layout or packs_stay)
    if keeps_layout or facts.sharding.in_effect:
        yield "the host's rows are not what the probe would try", ["probe"]
    if keeps_layout:
        compiled = " for a compiled model" if facts.host_packs and facts.compiled else ""
        yield f"{facts.host_layout} lays out the batches{compiled}", BATCHING
    if facts.sharding.in_effect:
        yield "the host shards the sequences, so smartpad cannot check another layout", BATCHING
    if facts.stage == "kto":
        yield "KTO estimates its KL term within each micro-batch", _ONLY_WITHIN_CALLS
    if facts.batch_effect:
        yield f"{facts.batch_effect} makes the loss depend on the layout", _SEES_PADDING
    if settings.padding_side == "left":
        yield "`padding_side: left` asks for padded rows", _ONLY_WITHIN_CALLS


def _for_sharding(info: RunInfo, degree: int) -> Iterator[Rule]:
    if degree == 1:
        return
    trainer = info.trainer
    if info.facts.sharding.ring > 1:
        yield "`sequence_parallel_mode` names a ring, and smartpad has only Ulysses", ["shard"]
    if any(model.support.has_state for model in info.models):
        yield "recurrent layers need the whole sequence on one rank", ["shard"]
    if uneven := uneven_world(info.facts.world_size or trainer.world_size, degree):
        yield uneven, ["shard"]
    if trainer.other_parallelism or trainer.tensor_parallel:
        yield "the ranks already split the model or the sequence in another way", ["shard"]
    if not trainer.has_deepspeed:
        yield "the exchange between ranks is DeepSpeed's, which is not installed", ["shard"]
    if info.kernel_multiple % degree:
        yield f"`pad_to_multiple_of` is no multiple of {degree}", ["shard"]


def _for_shapes(info: RunInfo, strategy: Strategy) -> Iterator[Rule]:
    settings, facts = info.settings, info.facts
    if facts.compiled:
        yield _RECOMPILES, ["skip", "share", "shard"]
    if settings.length_buckets and not settings.packing:
        yield "`length_buckets` asks for few shapes", [*FLATTENING, "merge", "skip", "share", "shard"]
    if facts.fixed_buffers:
        yield f"{facts.fixed_buffers} sizes its buffers for a micro-batch", ["merge"]
    if facts.tiling and facts.fp8:
        budget = settings.tokens_per_pass if isinstance(settings.tokens_per_pass, int) else 0
        rows = facts.micro_batch * (2 if strategy.pairs else 1)
        if facts.tiles(rows, budget) > facts.tiles_of_micro_batch(strategy.packed):
            reason = f"{facts.tiling.key} would cut a long row into more tiles than are aligned for FP8"
            yield reason, ("merge",) if facts.tiles() > 1 or strategy.packed else FLATTENING


def _for_trainer(info: RunInfo, strategy: Strategy) -> Iterator[Rule]:
    trainer, loss = info.trainer, info.loss
    if loss.unit is None:
        unknown = loss.caveat or "the loss is not known"
        yield unknown, _ONLY_WITHIN_CALLS if loss.masks_padding else (*_ONLY_WITHIN_CALLS, "pad")
    if trainer.neftune:
        yield "NEFTune scales its noise by the padded length", _SEES_PADDING
    if trainer.router_loss:
        yield _BALANCE_LOSS, [*OWN_PASSES, "pad"]
    if trainer.data_parallel:
        yield (
            "DataParallel splits each micro-batch by rows; launch one process per GPU",
            [*BATCHING, "isolate", "probe"],
        )
    if trainer.fp8_in_evaluation:
        yield "Transformer Engine keeps FP8 on in evaluation, so a probe would change its scales", [*BATCHING, "probe"]
    if len(info.models) > 1:
        yield "the loss uses a reference model, which gets no boundaries", ["isolate"]
    if trainer.unknown_hook:
        yield f"the hook `{trainer.unknown_hook}` {UNKNOWN_HOOK}", _AS_THE_HOST
    if trainer.logit_hook:
        yield f"the forward hook `{trainer.logit_hook}` may read the logits", ["skip"]
    if trainer.counts_labels:
        yield f"{trainer.counts_labels} may count padding", ["pad"]

    if loss.caveat:
        yield loss.caveat, ["regroup"]
    if trainer.updates_in_backward:
        yield "the optimizer updates the weights within each backward pass", ["regroup"]
    if trainer.sees_micro_batches:
        yield f"{trainer.sees_micro_batches} runs for each micro-batch", ["regroup"]
    if trainer.zero_2_offloads_at_once:
        yield "without gradient accumulation, ZeRO-2's offloading expects one pass in a step", ["merge", "shard"]
    if trainer.deepspeed_counts_passes:
        yield "before accelerate 1.8, DeepSpeed finds a step's end by counting its passes", ["merge", "shard"]
    if strategy.compiled and (strategy.pairs or loss.by_function):
        yield _NEEDS_HOOKS, ["merge"]
    if loss.reads == "row" if strategy.pairs else loss.reads_logits:
        yield "the trainer reads the model's outputs itself, for its loss or its metrics", ["skip"]
    if trainer.tensor_parallel:
        yield "tensor parallelism splits the output layer", ["skip"]


def _for_model(model: ModelInfo, info: RunInfo, strategy: Strategy) -> Iterator[Rule]:
    config = model.config
    if model.kind in _OTHER_KINDS:
        yield _OTHER_KINDS[model.kind], [*_SEES_PADDING, "isolate", "probe"]
    if model.unread_adapter:
        yield f"smartpad has not read PEFT's {model.unread_adapter}", _AS_THE_HOST
    if model.batch_norm:
        yield "batch normalisation mixes the samples of a micro-batch", _SEES_PADDING
    if config.get("output_router_logits") and config.get("router_aux_loss_coef", 1):
        yield _BALANCE_LOSS, [*OWN_PASSES, "pad"]
    if config.get("aux_loss_alpha"):  # It is computed within the layers, where it counts padding.
        yield _BALANCE_LOSS, _SEES_PADDING
    if any(map(config.get, _EXPERT_CAPACITY)):
        yield "the experts' capacity depends on the micro-batch", _SEES_PADDING
    if reason := scales_with_rows(config, info.longest):
        yield reason, _SEES_PADDING
    if model.unrecognised_code:
        yield f"{model.unrecognised_code} is code that smartpad does not know", _SEES_PADDING
    if own := model.own_backward:
        yield f"the model's code has a backward pass of its own in {own}, which the probe cannot run here", BATCHING
    if model.kind == "pooling" and not strategy.pairs:
        yield "the model predicts no next token, and may pool over padding", ["pad"]

    if strategy.compiled and (model.support.has_state or model.towers):
        yield _NEEDS_HOOKS, ["merge"]
    is_plain_sdpa = model.attention == "sdpa" and not any(map(config.get, _ATTENTION_DROPOUT))
    if strategy.compiled and not (is_plain_sdpa or "flash" in model.attention):
        yield "a compiled model needs FlashAttention, or SDPA without dropout", ["merge"]
    if model.support.boundaries:
        yield "a plugin's `boundaries` restart a state, which cannot fork", ["share"]
    if reason := next(_needs_rows(model), None):
        yield reason, [*FLATTENING, "isolate"]
    if reason := unprobed(config, info.longest):
        yield reason, FLATTENING
    if not model.attention_interface:
        yield _NO_INTERFACE, ["pad"]

    if model.output_layer == "none":
        yield "the model names no output layer", ["skip"]
    if model.output_layer == "unrecognised":
        yield "the output layer's `forward` is code that smartpad does not know", ["skip"]
    # Each chunk would gather the weights again, and ranks differ in their number of chunks.
    if info.trainer.engine and model.output_layer != "linear":
        yield "the output layer is sharded, and is in FP8, is quantised or has an adapter", ["skip"]


def _needs_rows(model: ModelInfo) -> Iterator[str]:
    config, support, attention = model.config, model.support, model.attention
    if kinds := set(config.get("layer_types") or config.get("layers_block_type") or ()) - support.layer_types:
        yield f"{' and '.join(sorted(kinds))} layers do not restart at a sample's boundary"
    if model.recurrent and not support.has_state:
        yield "convolutional or recurrent layers carry state from one sample into the next"
    if support.mixers and model.zero_3:
        yield "ZeRO-3 gathers weights at each call of a recurrent layer, and ranks would differ in their calls"
    if model.row_adapter:
        yield "the adapter works row by row"
    if support.attends and attention not in ("sdpa", "eager") and "flash" not in attention:
        yield f"attention by {attention} cannot be given boundaries"
    if support.attends and not model.attention_interface:
        yield _NO_INTERFACE
    if support.attends and not model.takes_positions:
        yield "the model takes no position_ids"
    if config.get("attention_chunk_size"):
        yield "chunked attention counts its chunks from the start of the row"


def _for_calls(info: RunInfo) -> Iterator[Rule]:
    loss = info.loss
    if info.facts.compiled:
        yield _RECOMPILES, ["call"]
    if info.facts.stage == "ppo":
        yield _OWN_LOOP, ["call"]
    if loss.by_function:
        yield "the trainer's own function gets the model's logits", ["skip"]
    if not (loss.unit or loss.masks_padding or loss.known_within or info.settings.batching == "flatten"):
        yield UNVOUCHED, ["call"]


def _for_memory(info: RunInfo) -> Iterator[Rule]:
    """Recomputing a layer is neutral only where it has no side effect, and the gradient reaches all that it made."""
    facts, trainer, model = info.facts, info.trainer, info.models[0]
    if facts.compiled:
        yield "a compiled model would compile again", ["measure"]
    if trainer.spread or trainer.data_parallel:
        yield "one process uses several devices", ["measure"]
    if facts.stage == "ppo":
        yield _OWN_LOOP, ["measure"]

    if model.kind in _OTHER_KINDS:
        yield _OTHER_KINDS[model.kind], CHECKPOINTING
    if trainer.offloads or model.checkpointing == "other":
        # The GPU then looks empty, while a larger pass would take more of the host's RAM.
        yield "the run offloads or checkpoints in a way of its own", [*CHECKPOINTING, "grow"]
    if facts.uses_transformer_engine:
        yield "Transformer Engine recomputes outside FP8", CHECKPOINTING
    if model.unrecognised_code:
        yield f"{model.unrecognised_code} is code that smartpad does not know", CHECKPOINTING
    if model.batch_norm:
        yield "batch normalisation would count a recomputed batch twice", CHECKPOINTING
    if not model.can_checkpoint:
        yield "the model does not support gradient checkpointing", CHECKPOINTING

    if model.checkpointing == "off":
        yield NO_CHECKPOINTING, ["keep"]
    if model.checkpointing == "reentrant" and (reader := _reads_within_layers(info)):
        yield f"reentrant checkpointing gives no gradient to what {reader} may take from within a layer", ["keep"]
    if model.config.get("num_kv_shared_layers"):
        yield "later layers take the keys of earlier ones", ["recompute"]
    if info.loss.unit is None and not info.loss.masks_padding:
        yield "an unknown loss may use the model's cache, which checkpointing turns off", ["recompute"]
    if model.zero_3:
        yield "ZeRO-3 needs checkpointing to be set up with the engine", ["recompute"]

    if trainer.engine or trainer.tensor_parallel or model.sharded or model.zero_3 or facts.tuning.sharded:
        yield "ranks that share weights gather them for each call, and would have to agree", ["tile", "offload"]
    if facts.tiling:
        yield f"{facts.tiling.key} is in charge of the MLPs", ["tile"]
    if model.row_adapter:
        yield "the adapter works row by row, and only within the model's call", CHECKPOINTING
    if not model.known_mlps:
        yield "the model has no dense MLP that smartpad has read", ["tile"]


def _for_fusing(info: RunInfo) -> Iterator[Rule]:
    if info.facts.compiled:
        yield "the compiler fuses operators by itself", ["fuse"]
    if info.facts.stage == "ppo":
        yield _OWN_LOOP, ["fuse"]
    if info.trainer.tensor_parallel:
        yield "tensor parallelism splits the layers", ["fuse"]
    if info.trainer.needs_reentry or info.models[0].zero_3:
        yield "DeepSpeed and the first FSDP are set up for the config's kind of checkpoint", ["stop_early"]


def _reads_within_layers(info: RunInfo) -> str | None:
    config = info.models[0].config
    if info.trainer.router_loss or config.get("output_router_logits") or config.get("aux_loss_alpha"):
        return "the router's loss"
    if config.get("num_kv_shared_layers"):
        return "a later layer"
    return "an unknown loss" if info.loss.unit is None and not info.loss.masks_padding else None
