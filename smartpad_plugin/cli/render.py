"""Prints a plan for people."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..config.facts import RunFacts
from ..planning.decision import EXACT_LAYOUTS
from ..planning.plan import Plan
from .terminal import columns, literal

_BAR = 48
_HEADER = (
    "layout",
    "padding",
    "shared",
    "samples\nper step",
    "largest\npass",
    "tokens\ncut",
    "speed-up\nlimit",
    "same\ncurve",
)


def print_plan(plan: Plan, facts: RunFacts) -> None:
    console = Console()
    summary = _grid()
    summary.add_row("run", literal(f"{facts.host}, {facts.stage}"))
    if plan.enabled:
        summary.add_row("pad_to_multiple_of", Text(str(plan.pad_to_multiple_of), style="bold green"))
        summary.add_row("pad token", literal(plan.pad_token or "not known yet"))
        summary.add_row("padding side", f"{plan.padding_side}, and left for generation")
        probed = ", if the probe on the model agrees" if plan.batching in EXACT_LAYOUTS else ""
        summary.add_row("batching", "packing" if plan.packing and plan.packing.training else plan.batching + probed)
    console.print(summary)
    for title, lines, style in (("why", plan.reasons, "bold"), ("warnings", plan.warnings, "bold yellow")):
        if lines:
            console.print(f"\n{title}", style=style)
            items = _grid(gap=1)
            for line in lines:
                items.add_row("-", literal(line))
            console.print(items)


def print_data(data: Mapping[str, Any], facts: RunFacts) -> None:
    console = Console(highlight=False)
    console.print(f"\n[bold]lengths[/] of {data['samples']:,} samples, with {data['real_tokens']:,} tokens in all")
    most = max(each["samples"] for each in data["histogram"])
    bars = Table.grid(padding=(0, 1))
    bars.add_column(justify="right", no_wrap=True)
    bars.add_column(justify="right", no_wrap=True)
    block = "█" if console.encoding.startswith("utf") else "#"
    for each in data["histogram"]:
        bar = Text(block * -(-_BAR * each["samples"] // most), style="cyan")
        bars.add_row(f"{each['from']:,}-{each['to']:,}", f"{each['samples']:,}", bar)
    console.print(bars, "")

    rows = [
        [
            each["layout"] + (" *" if each["layout"] == data["expected"] else ""),
            f"{each['padding_share']:.1%}",
            f"{each['shared_token_share']:.0%}",
            f"{each['samples_per_step']:,.0f}",
            f"{each['largest_micro_batch']:,}",
            f"{each['cut_tokens']:,}",
            f"{each['speedup_limit']:.2f}x",
            "yes" if each["same_loss_curve"] else "no",
        ]
        for each in data["layouts"]
    ]
    console.print(columns(_HEADER, rows))
    console.print(
        "\n* is what this config gets. `stock` is the host without smartpad, and `host` is its layout at smartpad's "
        "multiple. Shared tokens are in a start that samples have in common, which is computed once. Passes are "
        "counted in positions. The limit is the gain over stock if time followed positions."
    )
    if facts.host_packs:
        console.print(literal(f"No row shows the host's own {facts.host_layout}: all are for this config without it."))


def _grid(gap: int = 2) -> Table:
    grid = Table.grid(padding=(0, gap))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    return grid
