"""The command line's entry point."""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import click

from ..config.files import load_config
from ..errors import SmartPadError
from ..planning.planner import make_plan
from ..plugins import create_manager
from ..run import parse_config
from .render import print_plan

BAD_INPUT = 2


@click.group()
@click.version_option(version("smartpad"), prog_name="smartpad")
def main() -> None:
    """Aligned, padding-free batches for LLaMA-Factory and Axolotl."""


@main.command()
@click.argument("config", type=click.Path(path_type=Path, readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
def plan(config: Path, as_json: bool) -> None:
    """Show how smartpad will pad the run in CONFIG, and why.

    CONFIG is a LLaMA-Factory or Axolotl file. No host, GPU or weights are needed.
    """
    try:
        manager = create_manager()
        parsed = parse_config(manager, load_config(config), host=None)
        result = make_plan(parsed.facts, parsed.settings, manager)
    except SmartPadError as error:
        click.echo(str(error), err=True)
        sys.exit(BAD_INPUT)
    if as_json:
        click.echo(json.dumps({"host": parsed.facts.host, **result.to_dict()}, indent=2))
    else:
        print_plan(result, parsed.facts)
