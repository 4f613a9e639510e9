"""What both commands need of the terminal."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

BAD_INPUT = 2
# Whether the file can be read is left to the loader, whose messages are one line.
FILE = click.Path(path_type=Path, readable=False)


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def literal(text: str) -> Text:
    """Names from a config must read as neither rich's markup nor the terminal's escape codes."""
    return Text(printable(text))


def columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(literal, row))
    return table


@contextmanager
def progress_bars(in_lines: bool = False) -> Iterator[Callable[[str], Callable[[int, int], None]]]:
    """Yields a function that adds a bar on stderr and returns its updater. A pipe gets nothing, unless `in_lines`."""
    parts = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*parts, console=console, transient=True, disable=not console.is_terminal) as progress:

        def add(name: str) -> Callable[[int, int], None]:
            task, said = progress.add_task(name, total=None), set[str]()

            def say(line: str) -> None:
                if in_lines and not console.is_terminal and line not in said:
                    said.add(line)
                    click.echo(f"{name}: {line}", err=True)

            def update(done: int, total: int) -> None:
                progress.update(task, completed=done, total=total)
                say(f"step {done} of {total}" if done else "starting")

            say("starting")
            return update

        yield add
