"""Confirms the config's facts on the live trainer, which has the last word."""

from dataclasses import replace
from typing import Any

from torch import nn

from ..config.facts import HostLayout, RunFacts, Sharding, grouping_key
from ..config.model import ModelShape, shape_from_config
from ..models.parts import position_table
from ..private.of_models import attention_of
from ..private.of_torch import is_compiled
from ..protocols import Trainer
from .precision import fp8_in_use

_TRL_STAGES = {
    "DPOTrainer": "dpo",
    "KTOTrainer": "kto",
    "ORPOTrainer": "orpo",
    "CPOTrainer": "simpo",
    "GRPOTrainer": "grpo",
    "RewardTrainer": "rm",
}


def confirmed_facts(trainer: Trainer, facts: RunFacts) -> RunFacts:
    args, sharding = trainer.args, _sharding(trainer)
    # Axolotl runs Ulysses on accelerate's ring axis, so for an equal size the config knows the kind better.
    if sharding is None or sharding.shards == facts.sharding.shards:
        sharding = facts.sharding
    if facts.host == "trainer":
        multiple = int(getattr(trainer.data_collator, "pad_to_multiple_of", None) or 1)
        facts = replace(facts, stage=_stage(trainer), host_multiple=multiple)
        facts = replace(facts, micro_batch=args.train_batch_size, accumulation=args.gradient_accumulation_steps)
    own_order = grouping_key(getattr(args, "train_sampling_strategy", None), getattr(args, "group_by_length", False))
    wraps = getattr(args, "packing", False) and getattr(args, "packing_strategy", None) == "wrapped"
    return replace(
        facts,
        model=_model_shape(trainer.model, facts.model),
        fp8=fp8_in_use(trainer) or facts.fp8,
        sharding=sharding,
        max_length=facts.max_length or getattr(args, "max_length", None),
        host_layout=facts.host_layout or _host_layout(trainer),
        isolation_hint=facts.isolation_hint or ("`packing_strategy: bfd`" if wraps else None),
        own_order=facts.own_order or own_order,
        compiled=facts.compiled or _is_compiled(trainer),
    )


def _stage(trainer: Trainer) -> str:
    names = [cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")]
    return next((_TRL_STAGES[name] for name in names if name in _TRL_STAGES), "sft")


def _host_layout(trainer: Trainer) -> HostLayout | None:
    if getattr(trainer.data_collator, "padding", None) == "max_length":
        return HostLayout.FIXED_LENGTH_COLLATOR
    if any(cls.__name__ == "DataCollatorWithFlattening" for cls in type(trainer.data_collator).__mro__):
        return HostLayout.FLATTENING_COLLATOR
    return next((HostLayout.of(key) for key in ("packing", "padding_free") if getattr(trainer.args, key, False)), None)


def _is_compiled(trainer: Trainer) -> bool:
    backend = getattr(getattr(trainer.accelerator.state, "dynamo_plugin", None), "backend", "NO")
    by_hand = map(is_compiled, trainer.model.modules())
    return bool(trainer.args.torch_compile) or getattr(backend, "value", backend) != "NO" or any(by_hand)


def _model_shape(model: nn.Module, known: ModelShape) -> ModelShape:
    config: Any = getattr(model, "config", None)
    if not hasattr(config, "to_dict"):
        return known if known.heads else ModelShape(source="the model has no transformers config")
    loaded = shape_from_config(config.to_dict(), "the loaded model's config")
    loaded = replace(loaded, learned_positions=position_table(model) or loaded.learned_positions)
    same = replace(loaded, source=known.source, vocabulary=known.vocabulary) == known
    return known if same and known.heads else loaded


def _sharding(trainer: Trainer) -> Sharding | None:
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    ulysses = getattr(parallelism, "sp_size", None) or 1
    ring = getattr(parallelism, "cp_size", None) or 1
    if ulysses * ring == 1:
        return None
    attention = attention_of(getattr(trainer.model, "config", None))
    return Sharding(ulysses=ulysses, ring=ring, flex_attention=attention == "flex_attention")
