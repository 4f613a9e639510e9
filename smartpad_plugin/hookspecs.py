"""The hooks that plugins implement. docs/plugins.md has an example."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

from .hooktypes import Constraint, Loss, ModelSupport

if TYPE_CHECKING:
    from .config.facts import RunConfig, RunFacts
    from .config.settings import Settings
    from .planning.plan import Plan
    from .trial.driver import Driver

PROJECT = "smartpad"

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec(firstresult=True)
def smartpad_parse_config(
    config: Mapping[str, Any], host: str | None, environment: Mapping[str, str]
) -> RunConfig | None:
    """Turn a host's raw config into settings and facts.

    Runs before any weights load, and in `smartpad plan`, where the host may not be installed. `host` names the
    running host, or is None when it has to be told from the keys. `environment` holds the variables that the run
    has or would have. Return None for another host's config.
    """


@hookspec
def smartpad_constraints(facts: RunFacts, settings: Settings) -> Iterable[Constraint] | Constraint | None:
    """Contribute constraints on the padded length. None contributes nothing.

    Runs once on the config and again on the live trainer, on every rank, so it must be pure. Raise ConfigError
    to refuse a run that padding cannot fix.
    """


@hookspec(firstresult=True)
def smartpad_build_collator(
    collator: Callable[..., Any], tokenizer: Any, plan: Plan, facts: RunFacts
) -> Callable[..., Any] | None:
    """Return the collator to use in place of the host's `collator`, or None to leave it to the next plugin.

    Runs when smartpad attaches to a trainer, for each of its collators. The result must pad to
    `plan.rounding.length(longest)` and must pickle.
    """


@hookspec(firstresult=True)
def smartpad_describe_loss(trainer: Any) -> Loss | None:
    """Say what the trainer's loss is made of, or return None to leave it to the next plugin.

    Runs when smartpad attaches and again before the first step. A trainer with a loss of its own keeps the host's
    layout unless a plugin vouches for it here.
    """


@hookspec(firstresult=True)
def smartpad_model_support(model: Any) -> ModelSupport | None:
    """Describe the family of `model`, or return None to leave it to the next plugin.

    `model` is the transformers model, without PEFT's or distributed wrappers. Runs when smartpad attaches and again
    before the first step, for the trained model and for any reference model.
    """


@hookspec
def smartpad_report(report: Mapping[str, Any], output_dir: Path) -> None:
    """Receive what goes into smartpad_report.json.

    Runs when training ends, on the rank that saves. An error here is logged, and fails nothing.
    """


@hookspec(firstresult=True)
def smartpad_driver(host: str) -> Driver | None:
    """Return what runs `host` for `smartpad plan --data` and `smartpad compare`, or None for another host."""
