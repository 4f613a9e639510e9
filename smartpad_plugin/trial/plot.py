"""A comparison's loss curves as an image. Needs the `plot` extra."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .comparison import curve

FORMATS = (".png", ".svg", ".pdf")


def save_plot(comparison: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, by in zip(panels, ("step", "seconds"), strict=True):
        for run, colour, width in zip(comparison["runs"], ("#d9822b", "#1f6fd0"), (4, 1.5), strict=True):
            panel.plot(*zip(*curve(run, by), strict=True), color=colour, linewidth=width, label=run["name"])
        panel.set_xlabel(by)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("loss")
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=110)
