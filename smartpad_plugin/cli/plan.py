"""`smartpad plan`."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import pluggy

from ..config.facts import RunFacts
from ..config.files import SUFFIXES, load_config, names_a_file, with_overrides
from ..config.launch import Environment, environment_of
from ..errors import ConfigError, SmartPadError
from ..estimate.data import Data, load_data
from ..estimate.expect import doubts, expected_strategy, with_expectations
from ..estimate.forecast import forecast, loss_at_limit
from ..planning.planner import make_plan
from ..planning.verdict import gains, verdict
from ..plugins import create_manager
from ..run import parse_config
from ..step.sizes import with_sizes
from ..trial.driver import driver_for
from ..trial.process import run_task
from .render import print_line, print_plan, print_tally
from .terminal import BAD_INPUT, FILE, progress_bars


@click.command()
@click.argument("config", type=FILE)
@click.argument("overrides", nargs=-1, metavar="[CONFIG]... [KEY=VALUE]...")
@click.option("--data", "with_data", is_flag=True, help="Have the host tokenise the data, and compare the layouts.")
@click.option("--world-size", type=click.IntRange(1), help="Plan for this many processes.")
@click.option("--strict", is_flag=True, help="Exit with status 2 if a hard rule is broken.")
@click.option("--accelerate-config", type=FILE, help="The file that `accelerate launch` will get.")
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
def plan(
    config: Path,
    overrides: tuple[str, ...],
    with_data: bool,
    world_size: int | None,
    strict: bool,
    accelerate_config: Path | None,
    as_json: bool,
) -> None:
    """Say what smartpad will do for the run in CONFIG, what that saves, and why.

    CONFIG is a LLaMA-Factory or Axolotl file. Several files, or a folder, get one line each. No GPU or weights are
    needed, and only --data needs the host.
    """
    environment = {**os.environ, **(environment_of(load_config(accelerate_config)) if accelerate_config else {})}
    if world_size:
        environment["WORLD_SIZE"] = str(world_size)
    manager, more = create_manager(), [word for word in overrides if names_a_file(word)]
    words = [word for word in overrides if word not in more]
    with_overrides({}, words)  # A bad one is an error of the command, and not of each file.

    def plan_file(path: Path) -> dict[str, Any]:
        return planned(manager, with_overrides(load_config(path), words), environment, strict, with_data)

    if not (more or config.is_dir()):
        result = plan_file(config)
        click.echo(json.dumps(result, indent=2)) if as_json else print_plan(result)
        return
    results = []
    for path in _files([config, *map(Path, more)]):
        try:
            results.append({"config": str(path), **plan_file(path)})
        except SmartPadError as error:
            results.append({"config": str(path), "error": str(error.args[0])})
        if not as_json:
            print_line(results[-1])
    click.echo(json.dumps(results, indent=2)) if as_json else print_tally(results)
    if any("error" in outcome for outcome in results):
        raise SystemExit(BAD_INPUT)


def _files(paths: Sequence[Path]) -> list[Path]:
    within = [[file for file in sorted(path.rglob("*")) if file.suffix.lower() in SUFFIXES] for path in paths]
    if empty := next((path for path, found in zip(paths, within, strict=True) if path.is_dir() and not found), None):
        raise ConfigError(f"{empty} holds no YAML file. Pass a config, or a folder of them.")
    return [file for path, found in zip(paths, within, strict=True) for file in found or [path]]


def planned(
    manager: pluggy.PluginManager, config: Mapping[str, Any], environment: Environment, strict: bool, with_data: bool
) -> dict[str, Any]:
    parsed = parse_config(manager, config, None, environment)
    facts, settings = parsed.facts, parsed.settings.model_copy(update={"strict": True} if strict else {})
    made = bare = make_plan(facts, settings, manager)
    strategy = expected_strategy(facts, settings)
    if made.enabled:
        made = with_expectations(bare, facts, strategy.checked())
    elif with_data:
        raise ConfigError("--data compares smartpad's layouts, but smartpad is switched off for this run.")
    found, saved = {}, None
    if with_data and facts.training:
        with _tokenised(manager, config, facts) as data:
            step = facts.micro_batch, facts.accumulation
            strategy, _ = with_sizes(strategy, data.lengths[:, 0], *step, made.rounding.kernel_multiple)
            made = with_expectations(bare, facts, strategy)
            figures, saved = forecast(data, facts, strategy, replace(made, rounding=bare.rounding))
            found = {"data": figures}
        made = replace(made, warnings=(*made.warnings, *loss_at_limit(data, facts, strategy)))
    acts = made.enabled and facts.training
    return {
        "host": facts.host,
        "stage": facts.stage if acts else None,
        "verdict": verdict(strategy, facts, made, saved, sure=bool(facts.model.text)),
        "doubt": doubts(strategy, facts, with_data) if acts else "",
        "level": strategy.level if acts else "none",
        "gains": list(gains(strategy, facts, made, saved)) if acts else [],
        "model_is_known": bool(facts.model.text),
        "declined": {name: why for name, why in strategy.declined().items() if why} if acts else {},
        **made.to_dict(),
        **found,
    }


@contextmanager
def _tokenised(manager: pluggy.PluginManager, config: Mapping[str, Any], facts: RunFacts) -> Iterator[Data]:
    driver_for(manager, facts.host)
    task = {"name": "tokenise", "host": facts.host, "config": config, "limit": facts.max_length}
    with tempfile.TemporaryDirectory(prefix="smartpad-") as name, progress_bars() as add_bar:
        bar = add_bar(f"tokenising in {facts.host}")
        result = run_task({**task, "packs": facts.host_packs}, Path(name), {"SMARTPAD_DISABLE": "1"}, bar)
        yield load_data(Path(name), result["cut_tokens"])
