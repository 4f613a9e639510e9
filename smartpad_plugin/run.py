"""One run, from a host's config to its plan."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import pluggy

from .config.facts import RunConfig
from .errors import ConfigError
from .planning.plan import Plan
from .planning.planner import make_plan
from .plugins import create_manager


class RankZeroLog:
    """Says each thing once, on rank 0, through the logger that it is given."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._said: set[str] = set()

    def info(self, message: str) -> None:
        self._say(logging.INFO, message)

    def warning(self, message: str) -> None:
        self._say(logging.WARNING, message)

    def announce(self, plan: Plan) -> None:
        self.info(f"pad_to_multiple_of = {plan.pad_to_multiple_of}")
        for reason in plan.reasons:
            self.info(f"  {reason}")
        for warning in plan.warnings:
            self.warning(warning)

    def _say(self, level: int, message: str) -> None:
        rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or "0"
        if rank in ("0", "-1") and message not in self._said:
            self._said.add(message)
            self._logger.log(level, "smartpad: %s", message)


class Run:
    """What an adapter keeps between parsing the config and meeting the trainer."""

    def __init__(self, config: RunConfig, manager: pluggy.PluginManager, log: RankZeroLog) -> None:
        self.settings = config.settings
        self.facts = config.facts
        self.manager = manager
        self.log = log

    @classmethod
    def start(cls, config: Mapping[str, Any], host: str, log: RankZeroLog) -> "Run":
        """Read a host's config and plan on it, so that mistakes show before weights load."""
        manager = create_manager()
        run = cls(parse_config(manager, config, host), manager, log)
        for warning in make_plan(run.facts, run.settings, manager).warnings:
            run.log.warning(warning)
        return run


def parse_config(manager: pluggy.PluginManager, config: Mapping[str, Any], host: str | None) -> RunConfig:
    parsed: RunConfig | None = manager.hook.smartpad_parse_config(config=config, host=host)
    if parsed is not None:
        return parsed
    if host is not None:
        raise ConfigError(f"the adapter for {host} is not registered. Install smartpad with pip.")
    raise ConfigError(
        "this is a config of neither host. LLaMA-Factory's has `model_name_or_path`; Axolotl's has `base_model`."
    )


def stand_aside(log: RankZeroLog, seam: str, supported: str, configured: bool) -> None:
    """Deal with a host that lacks a seam: stop if the user set our keys, and otherwise only warn."""
    problem = f"this host lacks {seam}. smartpad supports {supported}."
    if configured:
        raise ConfigError(f"{problem} Remove `pad_to_multiple_of` and `smartpad`, or set SMARTPAD_DISABLE=1.")
    log.warning(f"{problem} Standing aside: the host pads by itself.")
