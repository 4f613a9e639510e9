"""Attaches smartpad to a transformers.Trainer. Both adapters come through here."""

import logging
import os
from typing import Any

from ..config.facts import RunConfig, RunFacts
from ..config.launch import with_launch
from ..config.settings import BLOCK_KEY, MULTIPLE_KEY, read_settings
from ..config.values import count
from ..errors import ConfigError
from ..planning.plan import Plan
from ..planning.planner import make_plan
from ..plugins import create_manager
from ..private.of_trainers import COUNT_LABELS, GET_EVAL_SAMPLER, GET_TRAIN_SAMPLER, SAVE_CHECKPOINT
from ..protocols import Trainer
from ..report.versions import untested, versions
from ..run import RankZeroLog, Run, supported
from . import bridge
from .attachment import Attachment
from .loaders.collators import Collators
from .loaders.order import Order
from .loaders.packer import Packer, at_least_one
from .loaders.supervision import Supervision
from .pad_token import PadIdCheck
from .reporter import Reporter
from .startup import StartupChecks
from .steps.alignment import round_completions
from .steps.evaluation import Evaluation
from .steps.prober import Prober
from .steps.training import Steps

_ATTACHED = "_smartpad"
_KEEPS_THE_BATCH = (
    "`auto_find_batch_size` is set. smartpad keeps the configured batch, and splits a step that does not fit into "
    "more passes."
)


def attach(trainer: Any, *, max_length: int | None = None, **settings: Any) -> Plan:
    """Make `trainer` build its batches through smartpad, and return the plan.

    `settings` are `pad_to_multiple_of` and the keys of the `smartpad` block. `max_length` stands for a host's
    length limit: it is the capacity of a pack, and cuts nothing. Call this before `train()`.
    """
    if not (hasattr(trainer, "get_train_dataloader") and hasattr(trainer, "accelerator")):
        raise TypeError(f"smartpad: attach() takes a transformers.Trainer, not {type(trainer).__name__}.")
    configured = bool(settings)
    config = {MULTIPLE_KEY: settings.pop(MULTIPLE_KEY, "auto"), BLOCK_KEY: settings}
    facts = RunFacts(max_length=count("max_length", max_length))
    facts = with_launch(facts, getattr(trainer.args, "deepspeed", None), os.environ)
    run_config = supported(RunConfig(read_settings(config), facts), configured)
    return attach_run(trainer, Run(run_config, create_manager(), RankZeroLog(_transformers_logger())))


def attachment_of(trainer: Trainer) -> Attachment | None:
    return getattr(trainer, _ATTACHED, None)


def attach_run(trainer: Trainer, run: Run) -> Plan:
    if earlier := attachment_of(trainer):
        if earlier.run.settings != run.settings:
            raise ConfigError("this trainer is already attached with other settings. Build a new trainer.")
        return earlier.plan
    if not run.settings.enabled:
        for warning in run.facts.warnings:
            run.log.warning(warning)
        return make_plan(run.facts, run.settings, run.manager)

    if too_new := untested(versions()):
        run.log.warning(too_new)
    attachment = Attachment(trainer, run)
    if trainer.args.auto_find_batch_size and attachment.allowed.uses("merge"):
        run.log.info(_KEEPS_THE_BATCH)
    round_completions(attachment)
    _connect(attachment)
    setattr(trainer, _ATTACHED, attachment)
    return attachment.plan


def _connect(attachment: Attachment) -> None:
    """All that smartpad does to a trainer: for each method, the layers around it, outermost first."""
    trainer, facts, packing = attachment.trainer, attachment.facts, attachment.plan.packing
    order, packer, collators = Order(attachment), Packer(attachment), Collators(attachment)
    startup, reporter, prober = StartupChecks(attachment), Reporter(attachment), Prober(attachment)
    steps, evaluation = Steps(attachment, prober), Evaluation(attachment, prober)
    check_labels = Supervision(attachment).check_labels if Supervision.applies(facts) else None
    pack_training = packer.for_training if packing and packing.training else None
    pack_evaluation = packer.for_evaluation if packing and packing.evaluation else None
    keep_order = order.for_prediction if order.grouped_by_host else None
    routes: dict[str, list[bridge.Layer | None]] = {
        # The collators may change the plan, so it is published after them. The packer wraps the collator in use.
        "get_train_dataloader": [startup.publish_plan, collators.for_training, pack_training],
        "get_eval_dataloader": [startup.publish_plan, collators.for_evaluation, pack_evaluation],
        "get_test_dataloader": [startup.publish_plan, collators.for_evaluation, keep_order],
        GET_TRAIN_SAMPLER: [order.for_training if order.grouped_by_us or order.grouped_by_host else None],
        GET_EVAL_SAMPLER: [order.for_evaluation if order.grouped_by_host else None],
        COUNT_LABELS: [at_least_one if packing else None],
        # The ranks compare their plans before a step's first collective, which would hang if they differed.
        "get_batch_samples": [
            reporter.start_clock,
            startup.check_once,
            collators.before_training,
            steps.draw,
            check_labels,
            PadIdCheck(trainer).check_once,
        ],
        "training_step": [steps.train],
        "evaluation_loop": [collators.before_evaluating, attachment.memory.before_evaluating, evaluation.loop],
        "prediction_step": [startup.check_once, evaluation.step],
        "log": [reporter.add_to_log],
        SAVE_CHECKPOINT: [attachment.memory.make_room, reporter.add_to_checkpoint],
    }
    bridge.connect(trainer, routes)
    trainer.add_callback(steps)
    trainer.add_callback(reporter)
    if packing:
        attachment.count_packs = packer.count_packs


def _transformers_logger() -> logging.Logger:
    # transformers shows only warnings by default, which would hide the decision from whoever asked for it.
    logger = logging.getLogger("transformers.smartpad")
    if logger.level == logging.NOTSET:
        logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    return logger
