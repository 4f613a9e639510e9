"""Finds the logged metrics that differ between two runs."""

import re
from pathlib import Path

import numpy as np

from .compare import TOLERANCE
from .watch import Record

_MEASURES_THE_MACHINE = re.compile("runtime|per_sec|^memory/")


def changed_metrics(ours: Record, stock: Record) -> dict[str, float]:
    """The largest difference in each, as a share of its largest value. Evaluation's go by training's names."""
    changed: dict[str, float] = {}
    for key in {key for entry in stock.history or stock.trainer.state.log_history for key in entry}:
        found, expected = np.array(ours.logged(key)), np.array(stock.logged(key))
        assert found.shape == expected.shape, key
        if not (_MEASURES_THE_MACHINE.search(key) or np.allclose(found, expected, TOLERANCE, TOLERANCE)):
            name, share = key.removeprefix("eval_"), abs(found - expected).max() / max(abs(expected).max(), TOLERANCE)
            changed[name] = max(changed.get(name, 0), float(share))
    return changed


def listed_in_docs() -> set[str]:
    """The names in the first column of the table of metrics that follow the layout."""
    page = (Path(__file__).parents[1] / "docs" / "passes.md").read_text()
    section = page.partition("### What the logs show")[2].partition("\n## ")[0]
    return set(re.findall("`(.*?)`", " ".join(re.findall(r"^\|(.*?)\|", section, re.MULTILINE))))
