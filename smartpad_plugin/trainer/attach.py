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
from ..run import RankZeroLog, Run, supported
from .alignment import install_alignment
from .attachment import Attachment
from .batcher import Batcher
from .collators import Collators
from .order import install_order
from .packer import Packer
from .reporter import Reporter
from .startup import StartupChecks
from .supervision import Supervision

_ATTACHED = "_smartpad"


def attach(trainer: Any, *, max_length: int | None = None, **settings: Any) -> Plan:
    """Make `trainer` build its batches through smartpad, and return the plan.

    `settings` are `pad_to_multiple_of` and the keys of the `smartpad` block. `max_length` stands for a host's
    length limit: it is the capacity of a pack, and cuts nothing. Call this before `train()`.
    """
    if not (hasattr(trainer, "get_train_dataloader") and hasattr(trainer, "accelerator")):
        raise TypeError(f"smartpad: attach() takes a transformers.Trainer, not {type(trainer).__name__}.")
    configured = bool(settings)
    config = {MULTIPLE_KEY: settings.pop(MULTIPLE_KEY, "auto"), BLOCK_KEY: settings}
    facts = with_launch(
        RunFacts(max_length=count("max_length", max_length)), getattr(trainer.args, "deepspeed", None), os.environ
    )
    run_config = supported(RunConfig(read_settings(config), facts), configured)
    return attach_run(trainer, Run(run_config, create_manager(), RankZeroLog(_transformers_logger())))


def attachment_of(trainer: Any) -> Attachment | None:
    attachment: Attachment | None = getattr(trainer, _ATTACHED, None)
    return attachment


def attach_run(trainer: Any, run: Run) -> Plan:
    if earlier := attachment_of(trainer):
        if earlier.run.settings != run.settings:
            raise ConfigError("this trainer is already attached with other settings. Build a new trainer.")
        return earlier.plan
    if not run.settings.enabled:
        for warning in run.facts.warnings:
            run.log.warning(warning)
        return make_plan(run.facts, run.settings, run.manager)

    attachment = Attachment(trainer, run)
    # Each wraps the trainer's methods around the one before.
    Supervision(attachment).install()
    install_order(attachment)
    if attachment.plan.packing:
        packer = Packer(attachment)
        packer.install()
        attachment.count_packs = packer.count_packs
    Collators(attachment).install()
    install_alignment(attachment, ("training_step", "prediction_step"))
    Batcher(attachment).install()
    StartupChecks(attachment).install()
    Reporter(attachment).install()
    setattr(trainer, _ATTACHED, attachment)
    return attachment.plan


def _transformers_logger() -> logging.Logger:
    # transformers shows only warnings by default, which would hide the decision from whoever asked for it.
    logger = logging.getLogger("transformers.smartpad")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    return logger
