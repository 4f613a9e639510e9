"""Draws a comparison's losses and gradient norms, for a file and for the page."""

from io import StringIO
from pathlib import Path
from textwrap import shorten
from typing import Any

from .judge import NAMES
from .summary import Comparison, setting, sources

FORMATS = (".png", ".svg", ".pdf")
_CAPTION_WIDTH = 140
_PANELS = (("loss", "step"), ("loss", "seconds"), ("grad_norm", "step"))


def save_plot(comparison: Comparison, path: Path) -> None:
    figure = _figure(comparison)
    lines = (line.encode(errors="replace").decode() for line in (*sources(comparison), setting(comparison)))
    caption = "\n".join(shorten(line, _CAPTION_WIDTH, placeholder=" ...") for line in lines)
    figure.supxlabel(caption, x=0.01, ha="left", fontsize=8, color="#555", parse_math=False)
    figure.savefig(path, dpi=110)


def as_svg(comparison: Comparison) -> str:
    """An element for a page."""
    _figure(comparison).savefig(text := StringIO(), format="svg")
    return text.getvalue()[text.getvalue().index("<svg") :]


def _figure(comparison: Comparison) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = figure.subplots(1, len(_PANELS))
    for panel, (key, by) in zip(panels, _PANELS, strict=True):
        for run, colour, width in zip(comparison["runs"], ("#d9822b", "#1f6fd0"), (4, 1.5), strict=True):
            steps = run["steps"]
            across = range(1, len(steps) + 1) if by == "step" else [step["seconds"] for step in steps]
            values = [step[key] for step in steps]
            panel.plot(across, values, ".-", color=colour, linewidth=width, markersize=2 * width, label=run["name"])
        panel.set(xlabel=by, ylabel=NAMES[key])
        panel.spines[["top", "right"]].set_visible(False)
        if by == "step":
            panel.locator_params(axis="x", integer=True, min_n_ticks=1)
    if step := comparison["verdict"]["step"]:
        panels[0].axvline(step, color="#c0392b", linestyle=":", label="first difference")
    panels[0].legend(frameon=False)
    panels[1].set_xlim(left=0)
    return figure
