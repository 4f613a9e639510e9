"""`smartpad compare`."""

import json
import os
import time
from importlib.util import find_spec
from pathlib import Path

import click
from rich.console import Console

from ..config.files import expand_home, load_config, with_overrides
from ..errors import ConfigError
from ..planning.planner import make_plan
from ..plugins import create_manager
from ..report.file import write_atomically
from ..run import parse_config
from ..trial.comparison import compare_runs, notes, table
from ..trial.driver import driver_for
from ..trial.page import render_page
from ..trial.plot import FORMATS, save_plot
from .terminal import FILE, columns, literal, progress_bars


@click.command()
@click.argument("config", type=FILE)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--steps", type=click.IntRange(1), default=20, show_default=True, help="Optimizer steps in each run.")
@click.option("--packing", is_flag=True, help="Compare smartpad's packing off and on.")
@click.option("--world-size", type=click.IntRange(1), help="Start this many processes on this machine, by torchrun.")
@click.option("--out", type=FILE, help="The folder for compare.json and compare.html. By default a new one.")
@click.option("--plot", type=FILE, help="Also save the curves as a PNG, SVG or PDF file. Needs matplotlib.")
def compare(
    config: Path,
    overrides: tuple[str, ...],
    steps: int,
    packing: bool,
    world_size: int | None,
    out: Path | None,
    plot: Path | None,
) -> None:
    """Train a few steps of CONFIG twice in its host, stock and with smartpad.

    Nothing is uploaded, and the config's output folder is not touched.
    """
    manager, keys = create_manager(), with_overrides(load_config(config), overrides)
    ours = with_overrides(keys, ["smartpad.enabled=true", *(["smartpad.packing=true"] if packing else [])])
    parsed = parse_config(manager, ours, None, {**os.environ, "WORLD_SIZE": str(world_size or 1)})
    make_plan(parsed.facts, parsed.settings, manager)
    driver = driver_for(manager, parsed.facts.host)
    if plot and (plot.suffix.lower() not in FORMATS or not find_spec("matplotlib")):
        raise ConfigError(f"--plot needs matplotlib (the `plot` extra) and a name that ends in {', '.join(FORMATS)}.")
    out = out or Path(time.strftime("smartpad-compare-%Y%m%d-%H%M%S"))
    for folder in (out, *([plot.parent] if plot else [])):
        _check_writable(folder, driver.output_dir(keys))

    # These need a launcher even for one process.
    ranks = world_size or int(any(map(keys.get, ("deepspeed", "fsdp", "fsdp_config"))))
    if packing:
        keys = driver.without_packing(keys)
    with progress_bars() as add_bar:
        comparison = {"config": str(config), **compare_runs(keys, parsed.facts.host, steps, packing, ranks, add_bar)}
    console = Console()
    header, *rows = table(comparison)
    console.print(columns(header, rows), "", *map(literal, notes(comparison)), sep="\n")
    write_atomically(out / "compare.json", json.dumps(comparison, indent=2) + "\n")
    write_atomically(out / "compare.html", render_page(comparison).encode(errors="replace").decode())
    console.print(literal(f"Saved compare.html and compare.json in {out}"), soft_wrap=True)
    if plot:
        plot.parent.mkdir(parents=True, exist_ok=True)
        save_plot(comparison, plot)


def _check_writable(folder: Path, output_dir: str | None) -> None:
    try:
        whole, kept = folder.resolve(), expand_home(output_dir).resolve() if output_dir else None
        existing = next(each for each in (whole, *whole.parents) if each.exists())
    except (OSError, RuntimeError, ValueError) as error:
        raise ConfigError(f"--out or the run's `output_dir` is no usable path: {error}. Change it.") from None
    if kept and whole.is_relative_to(kept):
        raise ConfigError(f"{folder} is inside the run's `output_dir`, which compare leaves alone. Pass another --out.")
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise ConfigError(f"cannot write to {folder}. Pass another --out.")
