"""The command line's entry point."""

import sys
import traceback
from contextlib import redirect_stderr, redirect_stdout
from importlib.metadata import version
from typing import Any

import click

from ..errors import SmartPadError
from .compare import compare
from .plan import plan
from .streams import Unbreakable
from .terminal import BAD_INPUT, printable

CRASHED, INTERRUPTED = 3, 130


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        output, errors = (stream and Unbreakable(stream) for stream in (sys.stdout, sys.stderr))
        with redirect_stdout(output), redirect_stderr(errors):
            return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SmartPadError as error:
            click.echo("\n".join(map(printable, str(error).split("\n"))), err=True)
            sys.exit(BAD_INPUT)
        except KeyboardInterrupt:
            click.echo("smartpad: interrupted.", err=True)
            sys.exit(INTERRUPTED)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except Exception:  # Python's own status would be 1, which says that two runs differ.
            traceback.print_exc()
            sys.exit(CRASHED)


@click.group(cls=_Commands, commands=[plan, compare])
@click.version_option(version("smartpad"), prog_name="smartpad")
def main() -> None:
    """Aligned, padding-free batches for LLaMA-Factory and Axolotl."""
