"""How much faster one run was than another, and whether the machine was steady enough to tell."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

MOST_NOISE = 0.25
MANY_STEPS = 10
_SPREAD = (10, 90)


def tokens_per_second(steps: Sequence[Mapping[str, Any]]) -> tuple[float, Any]:
    """In all, and in each step. The first is left out: it warms the device up, and holds smartpad's probe."""
    timed = slice(len(steps) > 1, None)
    tokens = np.array([step["real_tokens"] for step in steps])[timed]
    seconds = np.diff([0, *(step["seconds"] for step in steps)])[timed]
    return float(tokens.sum() / seconds.sum()), tokens / seconds


def speedup(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Of the second run. All of its `steps` lie between `low` and `high`, or of many, four in five."""
    (theirs, their_steps), (ours, our_steps) = (tokens_per_second(run["steps"]) for run in runs)
    ratios = [own / other for own, other in zip(our_steps, their_steps, strict=False) if other]
    spread = _SPREAD if len(ratios) >= MANY_STEPS else (0, 100)
    low, high = np.percentile(ratios, spread).tolist() if len(ratios) > 1 else (None, None)
    steps = [step for run in runs for step in run["steps"]]
    slow, fast = np.percentile([step["pace"] for step in steps], _SPREAD)
    # A machine that is busy throughout keeps an even pace, but makes the process wait for a core.
    waiting = max(np.mean([step["waiting"] for step in run["steps"]]) for run in runs)
    noise = float(max(1 - slow / fast, waiting))
    return {
        "ratio": ours / theirs if theirs else None,
        "low": low,
        "high": high,
        "steps": len(ratios),
        "noise": noise,
        "too_noisy": noise > MOST_NOISE,
    }
