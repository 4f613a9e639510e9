"""Runs both sides of a comparison, and sums them up as `compare.json` holds them."""

import os
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ..config.facts import RunFacts
from ..errors import SmartPadError
from ..report.counts import Counts
from ..report.file import write_atomically
from ..report.versions import versions
from ..trial.process import HostStopped, OnProgress, run_task
from .judge import Excuse, Judge
from .sides import Side, differing_keys
from .speed import speedup, tokens_per_second

SCHEMA_VERSION = 1
_GENERATING = ("grpo", "gdpo", "ppo")
_OTHER_SAMPLES = {"packing": "`smartpad.packing`", "group_by_length": "`smartpad.batching: group_by_length`"}
_OTHER_SAMPLES["group_by_prefix"] = "`smartpad.batching: group_by_prefix`"
# The hosts' keys that bear on which tokens and labels a step holds.
_CHOOSES_SAMPLES = re.compile(
    r"dataset|^data_|template|prompt|system|tool|thinking|tokens$|tokeniz|processor|image|video|audio|_len$|length"
    r"|pack|batch|accumulation|seed|shuffl|sampl|stream|buffer|interleave|mix_|^val_|balance|drop_last|dedup|epochs"
    r"|train_on|mask_history|^base_model|^model_name|^stage$|^rl$|reward_model|parallel|ulysses"
)


@dataclass(frozen=True)
class Trial:
    """How both sides are run."""

    facts: RunFacts
    steps: int
    world_size: int | None
    progress: Callable[[str], OnProgress]
    folder: Path
    """It gets the log of a side that stops."""

    def train(self, side: Side, rounds_otherwise: bool = False) -> Any:
        # These need a launcher even for one process.
        ranks = self.world_size or int(any(map(side.keys.get, ("deepspeed", "fsdp", "fsdp_config"))))
        variables = {"SMARTPAD_DISABLE": "0"}
        if not ranks:  # One process would spread itself over all GPUs.
            variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        task = {"name": "train", "host": self.facts.host, "config": side.keys, "steps": self.steps}
        update = self.progress(f"{side.name}, with other rounding" if rounds_otherwise else side.name)

        def on_progress(done: int, total: int) -> None:
            if total == self.steps:  # The host has other bars before that of its steps.
                update(done, total)

        try:
            with tempfile.TemporaryDirectory(prefix="smartpad-") as folder:
                task["rounds_otherwise"] = rounds_otherwise
                return run_task(task, Path(folder), variables, on_progress, ranks)
        except HostStopped as error:
            write_atomically(log := self.folder / f"{side.name.replace(' ', '-')}.log", error.log)
            raise SmartPadError(f"on the side `{side.name}`, {error.args[0]}\nIts log is in {log}") from None


def compare_runs(sides: Sequence[Side], trial: Trial) -> dict[str, Any]:
    facts = trial.facts
    runs = [_summed_up(side, trial.train(side), facts) for side in sides]
    losses = zip(*([step["loss"] for step in run["steps"]] for run in runs), strict=False)
    differing = differing_keys(*sides)
    other_samples = _other_samples(runs, differing)
    fixes = " ".join(fix for fix in runs[1]["mends"] if fix not in runs[0]["mends"])
    excuse = other_samples
    if fixes:
        excuse = Excuse(f"smartpad fixes a wrong result of the host's: {fixes}")
    elif facts.stage in _GENERATING:
        excuse = Excuse("the model generates its samples, and rounding can change what it draws.")
    judge = Judge(runs[0], runs[1], by_token=facts.stage in ("sft", "pt"))
    verdict = judge.verdict(excuse, partial(trial.train, sides[0], rounds_otherwise=True))
    for step in (step for run in runs for step in run["steps"]):
        del step["sketch"]
    return {
        "config": str(sides[0].path),
        "schema_version": SCHEMA_VERSION,
        "host": facts.host,
        "verdict": verdict._asdict(),
        "largest_differences": judge.largest(),
        "speedup": speedup(runs),
        "same_samples": not other_samples,
        "differing_keys": differing,
        "largest_loss_difference": max((abs(a - b) for a, b in losses if None not in (a, b)), default=None),
        "warnings": list(facts.warnings),
        "runs": runs,
        "versions": versions(),
    }


def _summed_up(side: Side, run: dict[str, Any], facts: RunFacts) -> dict[str, Any]:
    steps = run["steps"]
    total = Counts(**{field.name: sum(step[field.name] for step in steps) for field in fields(Counts)})
    return {
        "name": side.name,
        "config": str(side.path),
        "overrides": side.overrides,
        "seconds": steps[-1]["seconds"],
        "real_tokens_per_second": tokens_per_second(steps)[0],
        "padding_share": total.padding_share,
        "shared_token_share": total.shared_tokens / max(total.real_tokens, 1),
        "logits_per_step": total.logits_in(facts) / len(steps),
        "recomputed_share": total.recomputed_share,
        "passes_per_step": total.passes / len(steps),
        **run,
    }


def _other_samples(runs: Sequence[dict[str, Any]], differing: Sequence[str]) -> Excuse | None:
    """Only a setting that can change them excuses them. Otherwise they are a fault."""
    if cause := next((_OTHER_SAMPLES[run["batching"]] for run in runs if run["batching"] in _OTHER_SAMPLES), None):
        return Excuse(f"{cause} gives the steps other samples.")
    counts = ([(step["real_tokens"], step["supervised_tokens"]) for step in run["steps"]] for run in runs)
    step = next((at for at, (one, other) in enumerate(zip_longest(*counts), 1) if one != other), None)
    causes = [key for key in differing if _CHOOSES_SAMPLES.search(key)]
    reason = f"the configs differ in {', '.join(causes)}, and step {step} holds other samples or labels."
    return Excuse(reason, step) if causes and step else None
