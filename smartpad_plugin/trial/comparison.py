"""Runs a config twice, and sums up the two runs."""

import math
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..config.settings import BLOCK_KEY
from ..config.values import block
from ..report.counts import Counts
from ..report.file import versions
from .process import OnProgress, run_task

SCHEMA_VERSION = 1
MEASURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "seconds": ("wall time", lambda value: f"{value:,.1f} s"),
    "real_tokens_per_second": ("real tokens per second", lambda value: f"{value:,.0f}"),
    "padding_share": ("padding", lambda value: f"{value:.1%}"),
    "peak_memory_bytes": ("peak memory", lambda value: f"{value / 2**30:,.2f} GiB"),
}


def compare_runs(
    config: Mapping[str, Any], host: str, steps: int, packing: bool, ranks: int, progress: Callable[[str], OnProgress]
) -> dict[str, Any]:
    own = {**block(BLOCK_KEY, config.get(BLOCK_KEY)), "enabled": True}
    if packing:
        sides = {"packing off": {**own, "packing": False, "eval_packing": None}, "packing on": {**own, "packing": True}}
    else:
        sides = {"stock": {"enabled": False}, "smartpad": own}
    variables = {"SMARTPAD_DISABLE": "0"}
    if not ranks:  # One process would spread itself over all cards.
        variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    runs = []
    for name, settings in sides.items():
        task = {"name": "train", "host": host, "config": {**config, BLOCK_KEY: settings}, "steps": steps}
        with tempfile.TemporaryDirectory(prefix="smartpad-") as folder:
            runs.append(_summed_up(name, run_task(task, Path(folder), variables, progress(name), ranks)))
    losses = zip(*([step["loss"] for step in run["steps"]] for run in runs), strict=False)
    differences = [abs(a - b) for a, b in losses if a is not None and b is not None]
    return {
        "schema_version": SCHEMA_VERSION,
        "host": host,
        "same_samples": not any(run["batching"] in ("packing", "group_by_length") for run in runs),
        "largest_loss_difference": max(differences, default=None),
        "runs": runs,
        "versions": versions(),
    }


def _summed_up(name: str, run: dict[str, Any]) -> dict[str, Any]:
    steps = run["steps"]
    for step in steps:  # JSON has no NaN.
        step["loss"] = step["loss"] if step["loss"] is not None and math.isfinite(step["loss"]) else None
    total = Counts(**{each.name: sum(step.get(each.name, 0) for step in steps) for each in fields(Counts)})
    # The first step warms the device up, and holds smartpad's probe.
    warm = steps[0] if len(steps) > 1 else {"seconds": 0, "real_tokens": 0}
    return {
        "name": name,
        "seconds": steps[-1]["seconds"],
        "real_tokens_per_second": (total.real_tokens - warm["real_tokens"]) / (steps[-1]["seconds"] - warm["seconds"]),
        "padding_share": total.padding_share,
        **run,
    }


def table(comparison: Mapping[str, Any]) -> list[list[str]]:
    """The header and the rows that both the terminal and the page show."""
    first, second = comparison["runs"]
    rows = [["", first["name"], second["name"], "ratio"]]
    for key, (label, shown) in MEASURES.items():
        ratio = f"{second[key] / first[key]:.2f}×" if first[key] and key != "padding_share" else ""
        rows.append([label, shown(first[key]), shown(second[key]), ratio])
    rows.append(["batching", first["batching"] or "host", second["batching"] or "host", ""])
    return rows


def notes(comparison: Mapping[str, Any]) -> list[str]:
    run, difference = comparison["runs"][1], comparison["largest_loss_difference"]
    if comparison["same_samples"]:
        cause = "Rounding in 16 bits and dropout make small differences."
    else:
        cause = "The steps hold different samples, so the curves are not meant to match."
    memory = "the process's resident memory" if run["device"] in ("CPU", "MPS") else "the most that tensors took"
    return [
        f"Largest difference in loss: {'unknown' if difference is None else f'{difference:.2g}'}. {cause}",
        f"{len(run['steps'])} steps on {run['device']}. The speed leaves out the first step. Memory is {memory}.",
    ]


def curve(run: Mapping[str, Any], by: str) -> list[tuple[float, float]]:
    """The loss by `step` or by `seconds`."""
    numbered = ({"step": number, **step} for number, step in enumerate(run["steps"], start=1))
    return [(step[by], step["loss"]) for step in numbered if step["loss"] is not None]
