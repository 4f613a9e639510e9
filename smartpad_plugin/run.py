"""One run, from a host's config to its plan."""

import logging
import os
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import pluggy

from .config.facts import RunConfig, RunFacts
from .config.launch import Environment, with_launch
from .config.mistakes import check_top_level
from .config.settings import Settings, is_configured, read_settings
from .errors import ConfigError
from .planning.plan import Plan
from .planning.planner import make_plan
from .plugins import create_manager


class RankZeroLog:
    """Says each thing once, on rank 0, through the logger that it is given."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._said: set[str] = set()
        self.fixes: list[str] = []
        """Where the stock host's result is wrong, and the run therefore differs from it."""

    def debug(self, message: str) -> None:
        self._say(logging.DEBUG, message)

    def info(self, message: str) -> None:
        self._say(logging.INFO, message)

    def fixed(self, message: str) -> None:
        self.fixes.append(message)
        self.info(message)

    def warning(self, message: str) -> None:
        self._say(logging.WARNING, message)

    def from_this_rank(self, message: str) -> None:
        self._logger.warning("smartpad: on rank %s, %s", _rank(), message)

    def from_any_rank(self, message: str) -> None:
        self.warning(message) if _rank() in ("0", "-1") else self.from_this_rank(message)

    def own_error(self, error: Exception) -> None:
        message = "smartpad: this is an error in smartpad's own code, so the run does without the part that failed"
        self._logger.error(message, exc_info=error)

    def announce(self, plan: Plan) -> None:
        self.info(f"pad_to_multiple_of = {plan.pad_to_multiple_of}")
        heads, *others = plan.reasons
        self.info(f"  {heads}")
        for reason in others:
            self.debug(f"  {reason}")
        for warning in plan.warnings:
            self.warning(warning)

    def _say(self, level: int, message: str) -> None:
        if _rank() in ("0", "-1") and message not in self._said:
            self._said.add(message)
            self._logger.log(level, "smartpad: %s", message.removeprefix("smartpad "))


def _rank() -> str:
    return os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or "0"


class Run:
    """What an adapter keeps between parsing the config and meeting the trainer."""

    def __init__(self, config: RunConfig, manager: pluggy.PluginManager, log: RankZeroLog) -> None:
        self.settings = config.settings
        self.facts = config.facts
        self.manager = manager
        self.log = log
        self.pad_token_reason: str | None = None
        """Set by an adapter that has chosen the pad token before the data was tokenised."""
        self.fp8_warning: str | None = None
        """Set by an adapter that knows why FP8 cannot take effect."""
        self.probe_seconds = 0.0

    def add_probe_time(self, start: float) -> None:
        self.probe_seconds += time.perf_counter() - start

    # A trainer is copied and pickled with all that it holds, and a manager holds modules.
    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "manager": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, manager=create_manager())

    @classmethod
    def start(
        cls, config: Mapping[str, Any], host: str, log: RankZeroLog, amend: Callable[[RunFacts], RunFacts] | None = None
    ) -> "Run":
        """Read a host's config and plan on it, so that mistakes show before weights load.

        `amend` adds what only the running host can tell.
        """
        manager = create_manager()
        run = cls(parse_config(manager, config, host, os.environ), manager, log)
        if amend:
            run.facts = amend(run.facts)
        for warning in make_plan(run.facts, run.settings, manager).warnings:
            run.log.warning(warning)
        return run


def read_run(
    config: Mapping[str, Any], host: str, read_facts: Callable[[], RunFacts], host_keys: Collection[str] = ()
) -> RunConfig:
    """An adapter's answer to `smartpad_parse_config`. When smartpad is off, the host's keys are not even read."""
    if not (settings := read_settings(config)).enabled:
        return RunConfig(settings, RunFacts(host=host))
    misplaced, facts = check_top_level(config, host_keys), read_facts()
    return RunConfig(settings, replace(facts, warnings=(*misplaced, *facts.warnings)))


def parse_config(
    manager: pluggy.PluginManager, config: Mapping[str, Any], host: str | None, environment: Environment
) -> RunConfig:
    parsed: RunConfig | None = manager.hook.smartpad_parse_config(config=config, host=host, environment=environment)
    if parsed is not None:
        if not parsed.settings.enabled:
            return parsed
        facts = with_launch(parsed.facts, config.get("deepspeed"), environment)
        return supported(replace(parsed, facts=facts), configured=is_configured(config))
    if host is not None:
        raise ConfigError(f"the adapter for {host} is not registered. Install smartpad with pip.")
    if "compute_environment" in config:
        raise ConfigError("this is accelerate's config, not a host's. Pass it by --accelerate-config.")
    raise ConfigError(
        "this is a config of neither host. LLaMA-Factory's has `model_name_or_path`; Axolotl's has `base_model`."
    )


def supported(config: RunConfig, configured: bool) -> RunConfig:
    """Return `config`, switched off if smartpad cannot work in the host's mode."""
    facts = config.facts
    if not (config.settings.enabled and facts.unsupported):
        return config
    warning = _aside(f"{facts.unsupported} builds its own batches, and smartpad does not support it.", configured)
    return RunConfig(Settings(enabled=False), replace(facts, warnings=(warning,)))


def stand_aside(log: RankZeroLog, internal: str, versions: str, configured: bool) -> None:
    log.warning(_aside(f"this host lacks {internal}. smartpad supports {versions}.", configured))


def _aside(problem: str, configured: bool) -> str:
    """Stop if the user set our keys, and otherwise return a warning."""
    if configured:
        raise ConfigError(f"{problem} Remove `pad_to_multiple_of` and `smartpad`, or set SMARTPAD_DISABLE=1.")
    return f"{problem} Standing aside: the host pads by itself."
