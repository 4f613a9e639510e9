"""Runs both sides of a comparison, and sums them up as `compare.json` holds them."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import fields
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ..config.facts import RunFacts
from ..report.counts import Counts
from ..report.versions import versions
from ..trial.process import OnProgress, run_task
from .judge import Excuse, judge
from .sides import Side, differing_keys
from .speed import speedup, tokens_per_second

SCHEMA_VERSION = 1
_GENERATING = ("grpo", "gdpo", "ppo")
_OTHER_SAMPLES = {"packing": "`smartpad.packing`", "group_by_length": "`smartpad.batching: group_by_length`"}
_OTHER_SAMPLES["group_by_prefix"] = "`smartpad.batching: group_by_prefix`"


def compare_runs(
    sides: Sequence[Side], facts: RunFacts, steps: int, world_size: int | None, progress: Callable[[str], OnProgress]
) -> dict[str, Any]:
    runs = [_summed_up(side, _train(side, facts.host, steps, world_size, progress(side.name))) for side in sides]
    losses = zip(*([step["loss"] for step in run["steps"]] for run in runs), strict=False)
    differing = differing_keys(*sides)
    other_samples = _other_samples(runs, differing)
    fixes = " ".join(fix for fix in runs[1]["mends"] if fix not in runs[0]["mends"])
    excuse = other_samples
    if fixes:
        excuse = Excuse(f"smartpad fixes a wrong result of the host's: {fixes}")
    elif facts.stage in _GENERATING:
        excuse = Excuse("the model generates its samples, and rounding can change what it draws.")
    return {
        "config": str(sides[0].path),
        "schema_version": SCHEMA_VERSION,
        "host": facts.host,
        "verdict": judge(runs, facts.stage in ("sft", "pt"), excuse)._asdict(),
        "speedup": speedup(runs),
        "same_samples": not other_samples,
        "differing_keys": differing,
        "largest_loss_difference": max((abs(a - b) for a, b in losses if None not in (a, b)), default=None),
        "runs": runs,
        "versions": versions(),
    }


def _train(side: Side, host: str, steps: int, world_size: int | None, progress: OnProgress) -> Any:
    # These need a launcher even for one process.
    ranks = world_size or int(any(map(side.keys.get, ("deepspeed", "fsdp", "fsdp_config"))))
    variables = {"SMARTPAD_DISABLE": "0"}
    if not ranks:  # One process would spread itself over all GPUs.
        variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    task = {"name": "train", "host": host, "config": side.keys, "steps": steps}
    with tempfile.TemporaryDirectory(prefix="smartpad-") as folder:
        # The host has other bars before that of its steps.
        return run_task(task, Path(folder), variables, lambda *bar: progress(*bar) if bar[1] == steps else None, ranks)


def _summed_up(side: Side, run: dict[str, Any]) -> dict[str, Any]:
    steps = run["steps"]
    total = Counts(**{field.name: sum(step[field.name] for step in steps) for field in fields(Counts)})
    return {
        "name": side.name,
        "config": str(side.path),
        "overrides": side.overrides,
        "seconds": steps[-1]["seconds"],
        "real_tokens_per_second": tokens_per_second(steps)[0],
        "padding_share": total.padding_share,
        **run,
    }


def _other_samples(runs: Sequence[dict[str, Any]], differing: Sequence[str]) -> Excuse | None:
    """Only a setting excuses them. Under equal configs, other samples would be a fault."""
    if cause := next((_OTHER_SAMPLES[run["batching"]] for run in runs if run["batching"] in _OTHER_SAMPLES), None):
        return Excuse(f"{cause} gives the steps other samples.")
    counts = ([(step["real_tokens"], step["supervised_tokens"]) for step in run["steps"]] for run in runs)
    step = next((at for at, (one, other) in enumerate(zip_longest(*counts), 1) if one != other), None)
    reason = f"the configs differ, and step {step} holds other samples or labels."
    return Excuse(reason, step) if differing and step else None
