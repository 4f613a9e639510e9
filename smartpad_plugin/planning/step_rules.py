"""The table of rules: what may not be done to a run's steps, and why. It holds what the probe cannot see."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

from ..config.facts import RunFacts
from ..config.settings import Settings
from ..config.trainer import ModelFacts, TrainerFacts
from ..errors import ConfigError
from ..families.decoders import support_of_layers
from ..hooktypes import Loss
from .decision import Decision, Transform
from .packing import keeps_samples_apart
from .reach import scales_with_rows, unprobed

Rule = tuple[Any, ...]
"""A reason or something false, and then each `Change` that it rules out."""

UNVOUCHED = "the loss may read padding, unless `batching: flatten` says that it does not"
UNKNOWN_HOOK = "may change the training, unless `read_only` or `smartpad.read_only_hooks` says that it only watches"

_ALL = get_args(Transform)
_AS_THE_HOST = (*_ALL, "pad", "probe", "keep", "recompute")
_STEP = ("step", "skip")
_PAIR_STAGES = ("dpo", "ipo", "orpo", "simpo", "rm")
_NEEDS_HOOKS = "under `torch_compile`, smartpad joins samples only for a plain text model with its own loss"
_BALANCE_LOSS = "the router's balance loss is computed over each micro-batch"
_EXPERT_CAPACITY = ("expert_capacity", "capacity_factor", "moe_capacity_factor")
_ATTENTION_DROPOUT = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")
_OTHER_KINDS = {
    "not transformers": "the model is not a transformers model",
    "prompt learning": "the adapter adds its own tokens row by row",
    "encoder-decoder": "the model has an encoder and a decoder",
}


def decide(run: RunFacts, settings: Settings, trainer: TrainerFacts | None = None) -> Decision:
    """Apply the rules. Without a `trainer`, only those of which the config leaves no doubt."""
    other = "`smartpad.packing`" if settings.packing else run.host_layout or run.own_order
    if settings.batching == "group_by_length" and other:
        raise ConfigError(f"`smartpad.batching: group_by_length` cannot work with {other}. Turn one of the two off.")
    trainer = trainer or TrainerFacts(models=(ModelFacts(support=support_of_layers(run.model.text)),))
    loss, degree = trainer.loss or _usual_loss(run), 1 if run.sharding.in_effect else run.sharding.shards
    decision = Decision(settings, pairs=loss.unit == "pair", degree=degree)
    isolates = settings.packing and keeps_samples_apart(run, settings)
    decision = replace(decision, packed=settings.packing or run.host_packs, isolates=isolates)
    sharding = list(_for_sharding(run, trainer, degree)) if degree > 1 else []
    decision = _applied(decision, [*_for_torch(run, trainer), *_for_layouts(run, decision), *sharding])
    if "flatten" not in decision.declined:
        decision = replace(decision, compiled=run.compiled)
    of_models = [rule for model in trainer.models for rule in _for_model(model, trainer, decision)]
    decision = _applied(decision, [*_for_shapes(run, decision), *_for_trainer(trainer, loss, decision), *of_models])
    return _applied(decision, [*_for_calls(run, trainer, loss, decision), *_for_memory(run, trainer, loss)])


def uneven_world(world_size: int | None, degree: int) -> str | None:
    uneven = world_size and world_size % degree
    return f"a world size of {world_size} does not split into groups of {degree}" if uneven else None


def _applied(decision: Decision, rules: list[Rule]) -> Decision:
    for reason, *changes in rules:
        decision = decision.without(str(reason), *changes) if reason else decision
    return decision


def _usual_loss(run: RunFacts) -> Loss:
    if run.stage not in _PAIR_STAGES:
        return Loss("token", reads_logits=False)
    reads_rows = run.stage == "orpo" or (run.stage == "rm" and not run.scores_by_position)
    return Loss("pair", reads="row" if reads_rows else "answer")


def _for_torch(run: RunFacts, trainer: TrainerFacts) -> Iterator[Rule]:
    """Older ones cannot tell what memory a GPU has free, or run a compiled model without its compiler."""
    if trainer.torch and trainer.torch.release < (2, 6):
        reason = f"all but the alignment needs torch 2.6 or later, and {trainer.torch.base_version} is installed"
        yield reason, *_ALL, "measure"
        yield run.compiled and reason, "probe", "isolate"


def _for_layouts(run: RunFacts, decision: Decision) -> Iterator[Rule]:
    settings, effect = decision.settings, run.batch_effect and f"{run.batch_effect} makes the loss depend on the layout"
    yield effect, "pad"
    kept = not settings.packing and (run.keeps_layout or (run.host_packs and (decision.pairs or run.compiled)))
    yield (kept or run.sharding.in_effect) and "the host's rows are not what the probe would try", "probe"
    compiled = " for a compiled model" * (run.host_packs and run.compiled)
    yield kept and f"{run.host_layout} lays out the batches{compiled}", *_ALL
    yield run.sharding.in_effect and "the host shards the sequences, so smartpad cannot check another layout", *_ALL
    yield run.stage == "kto" and "KTO estimates its KL term within each micro-batch", *_STEP
    yield effect, *_ALL
    yield settings.padding_side == "left" and "`padding_side: left` asks for padded rows", *_STEP


def _for_sharding(run: RunFacts, trainer: TrainerFacts, degree: int) -> Iterator[Rule]:
    has_state = any(model.support.has_state for model in trainer.models)
    yield run.sharding.ring > 1 and "`sequence_parallel_mode` names a ring, and smartpad has only Ulysses", "shard"
    yield has_state and "recurrent layers need the whole sequence on one rank", "shard"
    yield uneven_world(run.world_size or trainer.world_size, degree), "shard"
    split = trainer.other_parallelism or trainer.tensor_parallel
    yield split and "the ranks already split the model or the sequence in another way", "shard"
    yield not trainer.has_deepspeed and "the exchange between ranks is DeepSpeed's, which is not installed", "shard"
    yield trainer.kernel_multiple % degree and f"`pad_to_multiple_of` is no multiple of {degree}", "shard"


def _for_shapes(run: RunFacts, decision: Decision) -> Iterator[Rule]:
    settings = decision.settings
    yield run.compiled and "a compiled model would compile again for each new shape", "skip", "share", "shard"
    buckets = settings.length_buckets and not settings.packing and "`length_buckets` asks for few shapes"
    yield buckets, "flatten", "merge", "skip", "share", "shard"
    yield run.fixed_buffers and f"{run.fixed_buffers} sizes its buffers for a micro-batch", "merge"
    if tiling := run.tiling:
        budget = settings.tokens_per_pass if isinstance(settings.tokens_per_pass, int) else 0
        more = run.fp8 and run.tiles(run.micro_batch * (1 + decision.pairs), budget) > run.tiles_of_micro_batch(
            decision.packed
        )
        reason = more and f"{tiling.key} would cut a long row into more tiles than are aligned for FP8"
        yield reason, "merge" if run.tiles() > 1 or decision.packed else "flatten"


def _for_trainer(trainer: TrainerFacts, loss: Loss, decision: Decision) -> Iterator[Rule]:
    unknown = loss.unit is None and (loss.caveat or "the loss is not known")
    yield unknown, *(_STEP if loss.masks_padding else (*_STEP, "pad"))
    yield trainer.neftune and "NEFTune scales its noise by the padded length", *_ALL, "pad"
    yield trainer.router_loss and _BALANCE_LOSS, "step", "pad"
    by_rows = "DataParallel splits each micro-batch by rows; launch one process per GPU"
    yield trainer.data_parallel and by_rows, *_ALL, "isolate", "probe"
    scales = "Transformer Engine keeps FP8 on in evaluation, so a probe would change its scales"
    yield trainer.fp8_in_evaluation and scales, *_ALL, "probe"
    yield len(trainer.models) > 1 and "the loss uses a reference model, which gets no boundaries", "isolate"
    yield trainer.unknown_hook and f"the hook `{trainer.unknown_hook}` {UNKNOWN_HOOK}", *_AS_THE_HOST
    yield trainer.logit_hook and f"the forward hook `{trainer.logit_hook}` may read the logits", "skip"
    yield trainer.counts_labels and f"{trainer.counts_labels} may count padding", "pad"
    yield loss.caveat, "regroup"
    yield trainer.updates_in_backward and "the optimizer updates the weights within each backward pass", "regroup"
    yield trainer.sees_micro_batches and f"{trainer.sees_micro_batches} runs for each micro-batch", "regroup"
    one_pass = "without gradient accumulation, ZeRO-2's offloading expects one pass in a step"
    yield trainer.zero_2_offloads_at_once and one_pass, "merge", "shard"
    counts = "before accelerate 1.8, DeepSpeed finds a step's end by counting its passes"
    yield trainer.deepspeed_counts_passes and counts, "merge", "shard"
    yield decision.compiled and (decision.pairs or loss.by_function) and _NEEDS_HOOKS, "merge"
    reads_all = loss.reads == "row" if decision.pairs else loss.reads_logits
    yield reads_all and "the trainer reads the model's outputs itself, for its loss or its metrics", "skip"
    yield trainer.tensor_parallel and "tensor parallelism splits the output layer", "skip"


def _for_model(model: ModelFacts, trainer: TrainerFacts, decision: Decision) -> Iterator[Rule]:
    config, support, flash = model.config, model.support, "flash" in model.attention
    yield _OTHER_KINDS.get(model.kind), *_ALL, "pad", "isolate", "probe"
    yield model.unread_adapter and f"smartpad has not read PEFT's {model.unread_adapter}", *_AS_THE_HOST
    yield model.batch_norm and "batch normalisation mixes the samples of a micro-batch", *_ALL, "pad"
    balances = config.get("output_router_logits") and config.get("router_aux_loss_coef", 1)
    yield balances and _BALANCE_LOSS, "step", "pad"
    yield config.get("aux_loss_alpha") and _BALANCE_LOSS, *_ALL, "pad"  # Within the layers, where it counts padding.
    yield any(map(config.get, _EXPERT_CAPACITY)) and "the experts' capacity depends on the micro-batch", *_ALL, "pad"
    yield scales_with_rows(config, trainer.longest), *_ALL, "pad"
    yield model.unrecognised_code and f"{model.unrecognised_code} is code that smartpad does not know", *_ALL, "pad"
    own = f"the model's code has a backward pass of its own in {model.own_backward}, which the probe cannot run here"
    yield model.own_backward and own, *_ALL
    pools = model.kind == "pooling" and not decision.pairs
    yield pools and "the model predicts no next token, and may pool over padding", "pad"

    if decision.compiled:
        plain = flash or (model.attention == "sdpa" and not any(map(config.get, _ATTENTION_DROPOUT)))
        yield (support.has_state or model.towers) and _NEEDS_HOOKS, "merge"
        yield not plain and "a compiled model needs FlashAttention, or SDPA without dropout", "merge"
    yield support.has_state and "layers other than attention carry a state, which cannot fork", "share"
    yield from ((reason, "flatten", "isolate") for reason in _needs_rows(model))
    yield unprobed(config, trainer.longest), "flatten"
    yield not model.attention_interface and "the model does not use transformers' attention interface", "pad"

    yield model.output_layer == "none" and "the model names no output layer", "skip"
    yield (
        model.output_layer == "unrecognised" and "the output layer's `forward` is code that smartpad does not know",
        "skip",
    )
    # Each chunk would gather the weights again, and ranks differ in their number of chunks.
    gathers = trainer.engine and model.output_layer != "linear"
    yield gathers and "the output layer is sharded, and is in FP8, is quantised or has an adapter", "skip"


def _for_calls(run: RunFacts, trainer: TrainerFacts, loss: Loss, decision: Decision) -> Iterator[Rule]:
    if not decision.unpads:
        return
    yield run.compiled and "a compiled model would compile again for each new shape", "call"
    yield run.stage == "ppo" and "PPO's trainer has a loop of its own", "call"
    yield loss.by_function and "the trainer's own function gets the model's logits", "skip"
    known = loss.unit or loss.masks_padding or loss.known_within
    yield not (known or decision.settings.batching == "flatten") and UNVOUCHED, "call"


def _for_memory(run: RunFacts, trainer: TrainerFacts, loss: Loss) -> Iterator[Rule]:
    """Recomputing a layer is neutral only where it has no side effect, and the gradient reaches all that it made."""
    model, both = trainer.models[0], ("keep", "recompute")
    yield run.compiled and "a compiled model would compile again", "measure"
    yield (trainer.spread or trainer.data_parallel) and "one process uses several devices", "measure"
    yield run.stage == "ppo" and "PPO's trainer has a loop of its own", "measure"
    yield _OTHER_KINDS.get(model.kind), *both
    offloads = trainer.offloads or model.checkpointing == "other"
    yield offloads and "the run offloads or checkpoints in a way of its own", *both
    yield run.fp8 and run.fp8.backend == "te" and "Transformer Engine recomputes outside FP8", *both
    yield model.unrecognised_code and f"{model.unrecognised_code} is code that smartpad does not know", *both
    yield model.batch_norm and "batch normalisation would count a recomputed batch twice", *both
    yield not model.can_checkpoint and "the model does not support gradient checkpointing", *both
    yield model.checkpointing == "off" and "gradient checkpointing is off", "keep"
    shares_keys = model.config.get("num_kv_shared_layers") and "later layers take the keys of earlier ones"
    yield shares_keys, "recompute"
    unread = loss.unit is None and not loss.masks_padding
    yield unread and "an unknown loss may use the model's cache, which checkpointing turns off", "recompute"
    yield model.zero_3 and "ZeRO-3 needs checkpointing to be set up with the engine", "recompute"
    if model.checkpointing == "reentrant":
        routed = trainer.router_loss or model.config.get("output_router_logits") or model.config.get("aux_loss_alpha")
        inner = (routed and "the router's loss") or (shares_keys and "a later layer") or (unread and "an unknown loss")
        yield (
            inner and f"reentrant checkpointing gives no gradient to what {inner} may take from within a layer",
            "keep",
        )


def _needs_rows(model: ModelFacts) -> Iterator[object]:
    config, support, attention = model.config, model.support, model.attention
    kinds = set(config.get("layer_types") or config.get("layers_block_type") or ()) - support.layer_types
    yield kinds and f"{' and '.join(sorted(kinds))} layers do not restart at a sample's boundary"
    leaks = model.recurrent and not support.has_state
    yield leaks and "convolutional or recurrent layers carry state from one sample into the next"
    gathers = "ZeRO-3 gathers weights at each call of a recurrent layer, and ranks would differ in their calls"
    yield support.mixers and model.zero_3 and gathers
    yield model.row_adapter and "the adapter works row by row"
    if support.attends:
        takes_boundaries = attention in ("sdpa", "eager") or "flash" in attention
        yield not takes_boundaries and f"attention by {attention} cannot be given boundaries"
        yield not model.attention_interface and "the model does not use transformers' attention interface"
        yield not model.takes_positions and "the model takes no position_ids"
    yield config.get("attention_chunk_size") and "chunked attention counts its chunks from the start of the row"
