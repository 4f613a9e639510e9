"""The table and the sentences that the terminal, the page and the plot show of a comparison."""

import shlex
from collections.abc import Callable, Mapping
from typing import Any

from .judge import NAMES
from .speed import MANY_STEPS

Comparison = Mapping[str, Any]

# A label, how to show a value, and whether more is better.
_MEASURES: dict[str, tuple[str, Callable[[float], str], bool]] = {
    "real_tokens_per_second": ("real tokens per second", lambda value: f"{value:,.0f}", True),
    "seconds": ("time, first step included", lambda value: f"{value:,.1f} s", False),
    "peak_memory_bytes": ("peak memory", lambda value: f"{value / 2**30:,.2f} GiB", False),
}
_SAVINGS = {
    "padding_share": ("padding", "{:.1%}"),
    "shared_token_share": ("tokens that were shared", "{:.1%}"),
    "logits_per_step": ("positions with logits in a step", "{:,.0f}"),
    "recomputed_share": ("layers that were recomputed", "{:.0%}"),
    "passes_per_step": ("passes in a step", "{:,.1f}"),
}


def table(comparison: Comparison) -> list[list[str]]:
    """The header and the rows. A gain above 1 is always in the second run's favour."""
    first, second = comparison["runs"]
    rows = [["", first["name"], second["name"], "gain"]]
    for key, (label, shown, more_is_better) in _MEASURES.items():
        over, under = (second[key], first[key]) if more_is_better else (first[key], second[key])
        comparable = under and (key != "seconds" or comparison["same_samples"])
        rows.append([label, shown(first[key]), shown(second[key]), f"{over / under:.2f}×" if comparable else ""])
    return rows


def savings(comparison: Comparison) -> list[list[str]]:
    """The header and the rows of where the gain came from."""
    runs = comparison["runs"]
    rows = [[label, *(shown.format(run[key]) for run in runs)] for key, (label, shown) in _SAVINGS.items()]
    return [["where the work went", *(run["name"] for run in runs)], *rows]


def differences(comparison: Comparison) -> list[list[str]]:
    """The header and a row for each measure: its difference that is nearest to the bound, or furthest beyond it."""
    rows = [["largest difference", "at step", "size", "bound"]]
    for key, found in comparison["largest_differences"].items():
        shown = "{:.2%}" if key == "gradient" else "{:.2g}"
        rows.append([NAMES[key], str(found["step"]), shown.format(found["difference"]), shown.format(found["bound"])])
    return rows


def tables(comparison: Comparison) -> list[list[list[str]]]:
    return [rows for rows in (table(comparison), savings(comparison), differences(comparison)) if len(rows) > 1]


def speed(comparison: Comparison) -> str:
    found, name = comparison["speedup"], comparison["runs"][1]["name"]
    if found["ratio"] is None:
        return "The speed is not known, since no token was counted."
    said = f"With {name} it trained {found['ratio']:.2f}× as fast"
    if found["low"] is None:
        said += ", in too few steps for a spread."
    else:
        where = "in four steps out of five" if found["steps"] >= MANY_STEPS else f"over {found['steps']} steps"
        said += f" ({found['low']:.2f} to {found['high']:.2f} {where})."
    if found["too_noisy"]:
        said += f" The machine was too noisy to tell: other work changed its speed by {found['noise']:.0%}."
    return said


def sources(comparison: Comparison) -> list[str]:
    """What each side ran."""
    return [f"{run['name']}: {shlex.join([run['config'], *run['overrides']])}" for run in comparison["runs"]]


def setting(comparison: Comparison) -> str:
    run = comparison["runs"][1]
    precisions = " and ".join(dict.fromkeys(side["precision"] for side in comparison["runs"]))
    where = f"in {comparison['host']}, on {run['device']} in {precisions}"
    return f"{len(run['steps'])} steps {where}, with dropout off."


def notes(comparison: Comparison) -> list[str]:
    run, differing = comparison["runs"][1], ", ".join(comparison["differing_keys"])
    memory = "the process's resident memory" if run["device"] in ("CPU", "MPS") else "the most that tensors took"
    return [
        *([f"The configs differ in {differing}."] if differing else []),
        f"{setting(comparison)} The speed leaves out the first step. Memory is {memory}. A gain above 1 is in favour "
        f"of {run['name']}.",
    ]
