"""`smartpad compare`."""

import json
import os
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

import click
from rich.console import Console

from ..compare.comparison import Trial, compare_runs
from ..compare.page import render_page
from ..compare.plot import FORMATS, save_plot
from ..compare.sides import read_sides
from ..compare.summary import notes, speed, tables
from ..config.files import expand_home
from ..errors import ConfigError
from ..plugins import create_manager
from ..report.file import write_atomically
from ..run import parse_config
from ..trial.driver import driver_for
from .plan import planned
from .terminal import FILE, columns, literal, progress_bars

DIFFERENT = 1


@click.command()
@click.argument("config", type=FILE)
@click.argument("overrides", nargs=-1, metavar="[CONFIG] [[SIDE:]KEY=VALUE]...")
@click.option("--steps", type=click.IntRange(1), default=20, show_default=True, help="Optimizer steps in each run.")
@click.option("--packing", is_flag=True, help="Compare smartpad's packing off and on. The sides are off and on.")
@click.option("--world-size", type=click.IntRange(1), help="Start this many processes on this machine, by torchrun.")
@click.option("--out", type=FILE, help="The folder for compare.json and compare.html. By default a new one.")
@click.option("--plot", type=FILE, help="Also save the curves as a PNG, SVG or PDF file.")
def compare(
    config: Path,
    overrides: tuple[str, ...],
    steps: int,
    packing: bool,
    world_size: int | None,
    out: Path | None,
    plot: Path | None,
) -> None:
    """Train a few steps of CONFIG twice in its host, stock and with smartpad. Exit with status 1 if they differ.

    A second CONFIG is for smartpad's side. An override that begins with stock: or smartpad: is for that side alone.
    Nothing is uploaded, and the config's output folder is not touched.
    """
    manager, sides = create_manager(), read_sides(config, overrides, packing)
    environment = {**os.environ, "WORLD_SIZE": str(world_size or 1), "SMARTPAD_DISABLE": "0"}
    first, second = (planned(manager, side.keys, environment) for side in sides)
    if first["host"] != second["host"]:
        raise ConfigError(f"the configs are for {first['host']} and {second['host']}. Pass two of one host.")
    facts = parse_config(manager, sides[1].keys, None, environment).facts
    if not facts.training:
        raise ConfigError("this config does not train, so there is nothing to compare. Set `do_train: true`.")
    driver = driver_for(manager, facts.host)
    if plot and (plot.suffix.lower() not in FORMATS or plot.is_dir()):
        raise ConfigError(f"--plot needs the name of a file that ends in {', '.join(FORMATS)}.")
    out = out or Path(time.strftime("smartpad-compare-%Y%m%d-%H%M%S"))
    for folder, side in product((out, *([plot.parent] if plot else [])), sides):
        _check_writable(folder, driver.output_dir(side.keys))
    both = [replace(side, keys=driver.without_packing(side.keys)) if packing else side for side in sides]

    console = Console(highlight=False)
    console.print(*map(literal, (second["verdict"], *facts.warnings)), "", sep="\n")
    with progress_bars(in_lines=True) as add_bar:
        comparison = compare_runs(both, Trial(facts, steps, world_size, add_bar, out))
    console.print(literal(comparison["verdict"]["summary"]), style="bold")
    console.print(literal(speed(comparison)))
    for header, *rows in tables(comparison):
        console.print("", columns(header, rows))
    console.print("", *map(literal, notes(comparison)), sep="\n")
    write_atomically(out / "compare.json", json.dumps(comparison, indent=2) + "\n")
    write_atomically(out / "compare.html", render_page(comparison).encode(errors="replace").decode())
    console.print(literal(f"Saved compare.html and compare.json in {out}"), soft_wrap=True)
    if plot:
        plot.parent.mkdir(parents=True, exist_ok=True)
        save_plot(comparison, plot)
    if comparison["verdict"]["result"] == "different":
        raise SystemExit(DIFFERENT)


def _check_writable(folder: Path, output_dir: str | None) -> None:
    try:
        whole, kept = folder.resolve(), expand_home(output_dir).resolve() if output_dir else None
        existing = next(path for path in (whole, *whole.parents) if path.exists())
    except (OSError, RuntimeError, ValueError) as error:
        raise ConfigError(f"--out or the run's `output_dir` is no usable path: {error}. Change it.") from None
    if kept and whole.is_relative_to(kept):
        raise ConfigError(f"{folder} is inside the run's `output_dir`, which compare leaves alone. Pass another --out.")
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise ConfigError(f"cannot write to {folder}. Pass another --out.")
