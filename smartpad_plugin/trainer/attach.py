"""Attaches smartpad to a transformers.Trainer. Both adapters come through here."""

import logging
from dataclasses import replace
from typing import Any

from ..config.facts import RunConfig, RunFacts
from ..config.settings import BLOCK_KEY, MULTIPLE_KEY, read_settings
from ..errors import ConfigError
from ..planning.plan import Plan
from ..planning.planner import make_plan
from ..plugins import create_manager
from ..run import RankZeroLog, Run
from .batcher import Batcher
from .collators import install_collators
from .decision import expected_layout
from .lengths import fit_to_data
from .live import live_facts

_ATTACHED = "_smartpad"


def attach(trainer: Any, **settings: Any) -> Plan:
    """Make `trainer` build its batches through smartpad, and return the plan.

    `settings` are `pad_to_multiple_of` and the keys of the `smartpad` block. Call this before `train()`.
    """
    if not (hasattr(trainer, "get_train_dataloader") and hasattr(trainer, "accelerator")):
        raise TypeError(f"smartpad: attach() takes a transformers.Trainer, not {type(trainer).__name__}.")
    config = {MULTIPLE_KEY: settings.pop(MULTIPLE_KEY, "auto"), BLOCK_KEY: settings}
    run = Run(RunConfig(read_settings(config), RunFacts()), create_manager(), RankZeroLog(_transformers_logger()))
    return attach_run(trainer, run)


def is_attached(trainer: Any) -> bool:
    return hasattr(trainer, _ATTACHED)


def attach_run(trainer: Any, run: Run) -> Plan:
    if is_attached(trainer):
        settings, earlier = getattr(trainer, _ATTACHED)
        if settings != run.settings:
            raise ConfigError("this trainer is already attached with other settings. Build a new trainer.")
        return earlier  # type: ignore[no-any-return]
    if not run.settings.enabled:
        return make_plan(run.facts, run.settings, run.manager)

    facts = live_facts(trainer, run.facts)
    plan = make_plan(facts, run.settings, run.manager)
    plan = replace(plan, batching=expected_layout(trainer, run, facts, plan.rounding))
    plan = fit_to_data(plan, trainer, facts, run.settings)
    run.log.announce(plan)
    install_collators(
        trainer,
        lambda collator: run.manager.hook.smartpad_build_collator(
            collator=collator, tokenizer=trainer.processing_class, plan=plan, facts=facts
        ),
    )
    Batcher(trainer, run, facts, plan).install()
    setattr(trainer, _ATTACHED, (run.settings, plan))
    return plan


def _transformers_logger() -> logging.Logger:
    # transformers shows only warnings by default, which would hide the decision from whoever asked for it.
    logger = logging.getLogger("transformers.smartpad")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    return logger
