"""The adapter as a smartpad plugin. Imports nothing from the host."""

import copy
from collections.abc import Mapping
from typing import Any

from smartpad_plugin.config.facts import RunConfig, RunFacts
from smartpad_plugin.config.launch import Environment
from smartpad_plugin.data.collation.hooks import wrap
from smartpad_plugin.data.collation.multiple import Collator
from smartpad_plugin.hookspecs import hookimpl
from smartpad_plugin.hooktypes import Loss
from smartpad_plugin.inspection.loss import custom_loss, describe, pair_loss, unread_trainer
from smartpad_plugin.patching import class_name, comes_from
from smartpad_plugin.planning.plan import Plan
from smartpad_plugin.run import read_run
from smartpad_plugin.trial.driver import Driver

from .driver import LlamaFactory
from .keys import ASFT, GENERATES, HOST, other_engine, read_facts
from .modules import TRAINERS

_COLLATORS = "llamafactory.data.collator"
_STAGES = {f"{module}.{cls}": module.split(".")[2] for module, cls in TRAINERS.items()}
_MEDIA = frozenset({"images", "videos", "audios"})


@hookimpl
def smartpad_parse_config(config: Mapping[str, Any], host: str | None, environment: Environment) -> RunConfig | None:
    if host is None and (engine := other_engine(config)):
        return read_run(config, HOST, lambda: RunFacts(host=HOST, unsupported=engine))
    if host != HOST and (host is not None or "model_name_or_path" not in config):
        return None
    return read_run(config, HOST, lambda: read_facts(config, environment))


@hookimpl
def smartpad_build_collator(collator: Any, tokenizer: Any, plan: Plan) -> Collator | None:
    if type(collator).__module__ != _COLLATORS:
        return None
    if not _needs_model(collator):
        # With the model in it, the collator cannot be pickled for a worker once gradient checkpointing is on.
        collator = copy.copy(collator)
        collator.model = None
    plain = type(collator).__name__ == "SFTDataCollatorWith4DAttentionMask" and _is_text_only(collator)
    return wrap(collator, tokenizer, plan, plain=plain, ignorable=_MEDIA)


@hookimpl
def smartpad_describe_loss(trainer: Any) -> Loss | None:
    stage = next((_STAGES[name] for name in map(class_name, type(trainer).__mro__) if name in _STAGES), None)
    if stage in ("pt", "sft"):
        chosen = vars(trainer.finetuning_args).get  # Older hosts lack some of these losses.
        is_the_hosts = comes_from(trainer.compute_loss_func, [HOST])
        if chosen("use_asft_loss") and is_the_hosts:
            return unread_trainer(trainer, _STAGES) or ASFT
        return describe(trainer, _STAGES, (chosen("use_dft_loss") or chosen("use_eaft_loss")) and is_the_hosts)
    if stage == "ppo":
        return Loss(None, GENERATES, masks_padding=True)
    if stage is None:
        return None
    if (custom := custom_loss(trainer, known=_STAGES)) or stage == "kto":
        return custom
    if stage == "rm":
        return Loss("pair", reads="end")
    return pair_loss("bco" if trainer.finetuning_args.pref_bco_weight else trainer.finetuning_args.pref_loss)


@hookimpl
def smartpad_driver(host: str) -> Driver | None:
    return LlamaFactory() if host == HOST else None


def _needs_model(collator: Any) -> bool:
    computes_positions = getattr(collator, "get_rope_func", True) is not None
    return computes_positions or hasattr(collator.model, "prepare_decoder_input_ids_from_labels")


def _is_text_only(collator: Any) -> bool:
    """With a multimodal template the host adds a dummy image to text batches, and computes their positions."""
    try:
        media = collator.template.mm_plugin
        return not (
            collator.block_diag_attn
            or collator.get_rope_func
            or collator.processor
            or media.image_token
            or media.video_token
            or media.audio_token
        )
    except AttributeError:
        return False
