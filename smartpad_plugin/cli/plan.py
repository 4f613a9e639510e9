"""`smartpad plan`."""

import json
import os
import re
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
from ..config.mistakes import WatchedConfig
from ..errors import ConfigError, SmartPadError, bad_value
from ..estimate.data import Data, load_data
from ..estimate.expect import doubts, expected_strategy, with_expectations
from ..estimate.fit import USUAL_GPUS, as_long_as_allowed, on_gpus
from ..estimate.forecast import forecast, loss_at_limit
from ..estimate.gains import Gains
from ..estimate.memory import GIB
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
@click.option("--gpu", "gpus", multiple=True, metavar="SIZE", help="Plan for a GPU, such as 24GB. It may be repeated.")
@click.option("--world-size", type=click.IntRange(1), help="Plan for this many processes.")
@click.option("--strict", is_flag=True, help="Exit with status 2 if a hard rule is broken, or the run does not fit.")
@click.option("--accelerate-config", type=FILE, help="The file that `accelerate launch` will get.")
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
def plan(
    config: Path,
    overrides: tuple[str, ...],
    with_data: bool,
    gpus: tuple[str, ...],
    world_size: int | None,
    strict: bool,
    accelerate_config: Path | None,
    as_json: bool,
) -> None:
    """Say what smartpad will do for the run in CONFIG, which GPUs it fits, and what it gains.

    CONFIG is a LLaMA-Factory or Axolotl file. Several files, or a folder, get one line each. No GPU or weights are
    needed, and only --data needs the host.
    """
    environment = {**os.environ, **(environment_of(load_config(accelerate_config)) if accelerate_config else {})}
    if world_size:
        environment["WORLD_SIZE"] = str(world_size)
    manager, more = create_manager(), [word for word in overrides if names_a_file(word)]
    words = [word for word in overrides if word not in more]
    with_overrides({}, words)  # A bad one is an error of the command, and not of each file.
    sizes = read_gpus(gpus)

    def plan_file(path: Path) -> dict[str, Any]:
        in_file = load_config(path)
        given = WatchedConfig(with_overrides(in_file, words))
        result = planned(manager, given, environment, strict, with_data, sizes)
        return result | {"warnings": [*given.near_misses(given.keys() - in_file.keys()), *result["warnings"]]}

    if not (more or config.is_dir()):
        results = [plan_file(config)]
        click.echo(json.dumps(results[0], indent=2)) if as_json else print_plan(results[0])
    else:
        results = []
        for path in _files([config, *map(Path, more)]):
            try:
                results.append({"config": str(path), **plan_file(path)})
            except SmartPadError as error:
                results.append({"config": str(path), "error": str(error.args[0])})
            if not as_json:
                print_line(results[-1])
        click.echo(json.dumps(results, indent=2)) if as_json else print_tally(results)
    if any("error" in result or (strict and result["fits"] is False) for result in results):
        raise SystemExit(BAD_INPUT)


def read_gpus(words: Sequence[str]) -> Sequence[int]:
    """In bytes. A GPU that is sold with 24 GB has 24 GiB."""
    sizes = set()
    for word in ",".join(words).split(",") if words else ():
        found = re.fullmatch(r"\s*([0-9]{1,7}(?:\.[0-9]+)?)\s*(?:([GM])(?:i?B)?)?\s*", word, re.IGNORECASE)
        size = float(found[1]) * (GIB / 1024 if found[2] in ("M", "m") else GIB) if found else 0
        if not GIB < size <= 1024 * GIB:
            raise bad_value("--gpu", word, "its memory, above 1GB and up to 1024GB, such as 24GB or 23034MiB")
        sizes.add(int(size))
    return sorted(sizes) or USUAL_GPUS


def _files(paths: Sequence[Path]) -> list[Path]:
    within = [[file for file in sorted(path.rglob("*")) if file.suffix.lower() in SUFFIXES] for path in paths]
    if empty := next((path for path, found in zip(paths, within, strict=True) if path.is_dir() and not found), None):
        raise ConfigError(f"{empty} holds no YAML file. Pass a config, or a folder of them.")
    return [file for path, found in zip(paths, within, strict=True) for file in found or [path]]


def planned(
    manager: pluggy.PluginManager,
    config: Mapping[str, Any],
    environment: Environment,
    strict: bool = False,
    with_data: bool = False,
    gpus: Sequence[int] = (),
) -> dict[str, Any]:
    """What `--json` prints. `gpus` has the bytes of each one to plan for."""
    parsed = parse_config(manager, config, None, environment)
    facts, settings = parsed.facts, parsed.settings.model_copy(update={"strict": True} if strict else {})
    made = bare = make_plan(facts, settings, manager)
    strategy = expected_strategy(facts, settings)
    if made.enabled:
        made = with_expectations(bare, facts, strategy.checked())
    elif with_data:
        raise ConfigError("--data compares smartpad's layouts, but smartpad is switched off for this run.")
    acts, saved = made.enabled and facts.training, None
    found: dict[str, Any] = {"fits": None, "memory": None, "gpus": []}
    if acts and with_data:
        with _tokenised(manager, config, facts) as data:
            step = facts.micro_batch, facts.accumulation
            strategy, _ = with_sizes(strategy, data.lengths[:, 0], *step, made.rounding.kernel_multiple)
            made = with_expectations(bare, facts, strategy)
            compared = Gains(data, facts, strategy, replace(made, rounding=bare.rounding))
            figures, saved = forecast(compared, max(gpus or USUAL_GPUS))
            found |= {"data": figures, **(on_gpus(compared, gpus) if gpus else {})}
        made = replace(made, warnings=(*made.warnings, *loss_at_limit(data, facts, strategy)))
    elif acts and gpus and facts.max_length:
        found |= on_gpus(Gains(as_long_as_allowed(facts), facts, strategy, bare), gpus)
    return {
        "host": facts.host,
        "stage": facts.stage if acts else None,
        "verdict": found.pop("problem", None) or verdict(strategy, facts, made, saved, sure=bool(facts.model.text)),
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
    task = {"name": "tokenise", "host": facts.host, "config": dict(config), "limit": facts.max_length}
    with tempfile.TemporaryDirectory(prefix="smartpad-") as name, progress_bars() as add_bar:
        bar = add_bar(f"tokenising in {facts.host}")
        result = run_task({**task, "packs": facts.host_packs}, Path(name), {"SMARTPAD_DISABLE": "1"}, bar)
        data = load_data(Path(name), result["cut_tokens"])
        if not data.lengths.any():
            raise ConfigError("no sample is left after tokenising. Check the data set's format and the length limit.")
        yield data
