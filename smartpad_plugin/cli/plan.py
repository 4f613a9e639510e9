"""`smartpad plan`."""

import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import pluggy

from ..config.facts import RunFacts
from ..config.files import load_config, with_overrides
from ..config.launch import environment_of
from ..config.settings import Settings
from ..errors import ConfigError
from ..planning.plan import Plan
from ..planning.planner import make_plan
from ..plugins import create_manager
from ..run import parse_config
from ..trial.data import Data, load_data
from ..trial.driver import driver_for
from ..trial.expect import with_expectations
from ..trial.process import run_task
from ..trial.simulate import histogram, simulate
from .render import print_data, print_plan
from .terminal import FILE, progress_bars


@click.command()
@click.argument("config", type=FILE)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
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
    """Show how smartpad will pad the run in CONFIG, and why.

    CONFIG is a LLaMA-Factory or Axolotl file. No GPU or weights are needed, and only --data needs the host.
    """
    manager, keys = create_manager(), with_overrides(load_config(config), overrides)
    environment = {**os.environ, **(environment_of(load_config(accelerate_config)) if accelerate_config else {})}
    if world_size:
        environment["WORLD_SIZE"] = str(world_size)
    parsed = parse_config(manager, keys, None, environment)
    facts, settings = parsed.facts, parsed.settings.model_copy(update={"strict": True} if strict else {})
    result = make_plan(facts, settings, manager)
    if result.enabled:
        result = with_expectations(result, facts, settings)
    data = _on_data(manager, keys, facts, settings, result) if with_data else None
    if as_json:
        click.echo(json.dumps({"host": facts.host, **result.to_dict(), **({"data": data} if data else {})}, indent=2))
        return
    print_plan(result, facts)
    if data:
        print_data(data, facts)


def _on_data(
    manager: pluggy.PluginManager, config: Mapping[str, Any], facts: RunFacts, settings: Settings, plan: Plan
) -> dict[str, Any]:
    if not plan.enabled:
        raise ConfigError("--data compares smartpad's layouts, but smartpad is switched off for this run.")
    driver_for(manager, facts.host)
    task = {"name": "tokenise", "host": facts.host, "config": config, "limit": facts.max_length}
    with tempfile.TemporaryDirectory(prefix="smartpad-") as name, progress_bars() as add_bar:
        result = run_task(task, Path(name), {"SMARTPAD_DISABLE": "1"}, add_bar(f"tokenising in {facts.host}"))
        return _predicted(load_data(Path(name), result["cut_tokens"]), facts, settings, plan)


def _predicted(data: Data, facts: RunFacts, settings: Settings, plan: Plan) -> dict[str, Any]:
    if not data.lengths.any():
        raise ConfigError("no sample is left after tokenising. Check the data set's format and the length limit.")
    outcomes = simulate(data, facts, settings, plan)
    return {
        "samples": len(data.lengths),
        "real_tokens": int(data.lengths.sum()),
        "cut_tokens": data.cut_tokens,
        "histogram": [{"from": low, "to": high, "samples": count} for low, high, count in histogram(data.lengths)],
        "expected": "packing" if settings.packing else None if facts.host_packs else plan.batching,
        "layouts": [asdict(outcome) for outcome in outcomes],
    }
