"""The adapter as a smartpad plugin. Imports nothing from the host."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from smartpad_plugin.config.facts import RunConfig
from smartpad_plugin.config.launch import Environment
from smartpad_plugin.data.collation.fields import text_tokenizer
from smartpad_plugin.data.collation.hooks import wrap
from smartpad_plugin.data.collation.labels import pads_with_eos
from smartpad_plugin.data.collation.multiple import Collator
from smartpad_plugin.hookspecs import hookimpl
from smartpad_plugin.hooktypes import Loss
from smartpad_plugin.inspection.loss import describe, unread_trainer
from smartpad_plugin.patching import class_name
from smartpad_plugin.planning.plan import Plan
from smartpad_plugin.run import read_run
from smartpad_plugin.trial.driver import Driver

from .args import CARRIED
from .driver import Axolotl
from .keys import DISTILLATION, HOST, PLUGIN, is_listed, read_facts
from .tokens import relabel_conversations

_TEXT_COLLATOR = "axolotl.utils.collators.batching.DataCollatorForSeq2Seq"
# These override `compute_loss` or `training_step` only to count tokens, to free memory and to offload.
_KEEP_THE_LOSS = (
    "axolotl.core.trainers.base.AxolotlTrainer",
    "axolotl.core.trainers.dpo.trainer.AxolotlDPOTrainer",
    "axolotl.core.trainers.mixins.activation_checkpointing.ActivationOffloadingMixin",
    "axolotl.core.trainers.mixins.layer_offloading.LayerOffloadingMixin",
)
_DISTILS = "axolotl.integrations.kd.trainer.AxolotlKDTrainer"
_SUM_TOKENS = ("axolotl.monkeypatch.loss.dft", "axolotl.monkeypatch.loss.eaft")
_NOT_LISTED = f"`axolotl train` would run this config without smartpad. Add `plugins: [{PLUGIN}]`."


@hookimpl
def smartpad_parse_config(config: Mapping[str, Any], host: str | None, environment: Environment) -> RunConfig | None:
    if host != HOST and (host is not None or "base_model" not in config):
        return None
    run = read_run(config, HOST, lambda: read_facts(config, environment), CARRIED)
    if host is None and not is_listed(config.get("plugins")):
        return replace(run, facts=replace(run.facts, warnings=(*run.facts.warnings, _NOT_LISTED)))
    return run


@hookimpl
def smartpad_build_collator(collator: Any, tokenizer: Any, plan: Plan) -> Collator | None:
    # The host cuts each rank's shard at the end of its collator, which has to wait until the batch is aligned.
    if shard := getattr(collator, "cp_shard", None):
        collator = copy.copy(collator)
        collator.cp_shard = None
    plain = class_name(type(collator)) == _TEXT_COLLATOR and not getattr(collator, "emit_fa_varlen_kwargs", False)
    masks_eos = hasattr(collator, "processing_strategy") and pads_with_eos(text_tokenizer(tokenizer))
    if not (plain or shard or masks_eos):
        return None
    relabel = relabel_conversations if masks_eos else None
    return wrap(collator, tokenizer, plan, plain=plain, relabel=relabel, then=shard)


@hookimpl
def smartpad_describe_loss(trainer: Any) -> Loss | None:
    if not any(cls.__module__.startswith("axolotl.") for cls in type(trainer).__mro__):
        return None
    if getattr(trainer.args, "orpo_alpha", None):
        return Loss(None, "`orpo_alpha` replaces the model's loss")
    if _DISTILS in map(class_name, type(trainer).__mro__):
        return unread_trainer(trainer, (*_KEEP_THE_LOSS, _DISTILS)) or DISTILLATION
    function = getattr(trainer.compute_loss_func, "func", trainer.compute_loss_func)
    return describe(trainer, _KEEP_THE_LOSS, sums_tokens=getattr(function, "__module__", None) in _SUM_TOKENS)


@hookimpl
def smartpad_driver(host: str) -> Driver | None:
    return Axolotl() if host == HOST else None
