"""Prints a plan for people."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..config.facts import RunFacts
from ..planning.plan import Plan


def print_plan(plan: Plan, facts: RunFacts) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("run", _literal(f"{facts.host}, {facts.stage}"))
    if plan.enabled:
        table.add_row("pad_to_multiple_of", Text(str(plan.pad_to_multiple_of), style="bold green"))
        table.add_row("batching", plan.batching + ("" if plan.batching == "host" else ", if the model allows"))
    for index, reason in enumerate(plan.reasons):
        table.add_row("" if index else "why", _literal(f"- {reason}"))
    for warning in plan.warnings:
        table.add_row(Text("warning", style="yellow"), _literal(warning))
    Console().print(table)


def _literal(text: str) -> Text:
    """Names from a config must read as neither rich's markup nor the terminal's escape codes."""
    return Text("".join(char if char.isprintable() else repr(char)[1:-1] for char in text))
