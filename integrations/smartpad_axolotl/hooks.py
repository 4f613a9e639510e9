"""The adapter as a smartpad plugin. Imports nothing from the host."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from smartpad_plugin.collation.hooks import Collator, class_name, with_multiple, wrap
from smartpad_plugin.config.facts import RunConfig, RunFacts
from smartpad_plugin.config.settings import read_settings
from smartpad_plugin.exactness.loss import Loss, describe
from smartpad_plugin.hookspecs import hookimpl
from smartpad_plugin.planning.plan import Plan

from .facts import HOST, read_facts

_TEXT_COLLATOR = "axolotl.utils.collators.batching.DataCollatorForSeq2Seq"
# These override `compute_loss` or `training_step` only to count tokens and to offload.
_KEEP_THE_LOSS = (
    "axolotl.core.trainers.base.AxolotlTrainer",
    "axolotl.core.trainers.mixins.activation_checkpointing.ActivationOffloadingMixin",
    "axolotl.core.trainers.mixins.layer_offloading.LayerOffloadingMixin",
)
_NOT_LISTED = "Axolotl will not use smartpad until the config has `plugins: [smartpad_axolotl.SmartPadPlugin]`."


@hookimpl
def smartpad_parse_config(config: Mapping[str, Any], host: str | None) -> RunConfig | None:
    if host != HOST and (host is not None or "base_model" not in config):
        return None
    settings = read_settings(config)
    facts = read_facts(config) if settings.enabled else RunFacts(host=HOST)
    if host is None and not _is_listed(config.get("plugins")):
        facts = replace(facts, warnings=(*facts.warnings, _NOT_LISTED))
    return RunConfig(settings, facts)


@hookimpl
def smartpad_build_collator(collator: Any, tokenizer: Any, plan: Plan, facts: RunFacts) -> Collator | None:
    if facts.sharding.shards > 1 and hasattr(collator, "cp_shard"):
        # The host cuts each rank's shard inside this collator, and finds it by its type. It has to pad by itself.
        return with_multiple(collator, plan.rounding.fixed or plan.pad_to_multiple_of)
    if class_name(type(collator)) == _TEXT_COLLATOR:
        return wrap(collator, tokenizer, plan, plain=not getattr(collator, "emit_fa_varlen_kwargs", False))
    return None


@hookimpl
def smartpad_describe_loss(trainer: Any) -> Loss | None:
    if not any(cls.__module__.startswith("axolotl.") for cls in type(trainer).__mro__):
        return None
    if getattr(trainer.args, "orpo_alpha", None):
        return Loss(None, "`orpo_alpha` replaces the model's loss")
    return describe(trainer, known=_KEEP_THE_LOSS)


def _is_listed(plugins: object) -> bool:
    return isinstance(plugins, list) and any(
        isinstance(name, str) and name.startswith("smartpad_axolotl") for name in plugins
    )
