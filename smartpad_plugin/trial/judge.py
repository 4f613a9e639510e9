"""Says whether two runs trained alike, as far as their precision can show."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple

Run = Mapping[str, Any]

# How much each precision rounds, against bf16. In float32, most of that is the order of sums.
ROUNDING = {"float32": 0.02, "tf32": 0.25, "fp16": 0.25, "bf16": 1.0, "fp8": 8.0}
# The bounds at the first step in bf16. A pair's loss is a difference of long sums, and shows more of their rounding.
_OF_LOSS, _OF_A_PAIRS_LOSS, _OF_GRADIENT = 0.002, 0.1, 0.1
# One label's loss may be this far off. A mean over n labels is off by 1/√n of that.
_OF_A_LABEL = 0.2
# Rounding changes the weights, so the bounds grow by their first size in this many steps.
_STEPS_TO_DOUBLE = 10
# transformers 4 logs four decimals.
_LOGGED = 1e-4
_NAMES = {"loss": "loss", "grad_norm": "gradient norm"}


class Verdict(NamedTuple):
    result: Literal["same", "different", "not judged"]
    step: int | None
    """The first that differs."""
    summary: str


def judge(runs: Sequence[Run], by_token: bool, excuse: str | None) -> Verdict:
    """`excuse` says why the runs need not agree. `by_token` is for a loss that is a mean over labels."""
    precision = max((run["precision"] for run in runs), key=ROUNDING.__getitem__)
    first, second = (run["steps"] for run in runs)
    found = next(_differences(first, second, precision, by_token), None)
    if found and excuse:
        return Verdict("not judged", None, f"The curves are not meant to match: {excuse}")
    if found:
        step, what = found
        return Verdict("different", step, f"The training DIFFERS at step {step}: {what}.")
    if all(step["loss"] is None for step in first):
        return Verdict("not judged", None, "There is nothing to judge: neither run logged a finite loss.")
    agree = "loss and gradient norm agree" if any(step["grad_norm"] for step in first) else "the loss agrees"
    return Verdict("same", None, f"The training is the same: {agree} at every step, within {precision}'s rounding.")


def _differences(first: list[Run], second: list[Run], precision: str, by_token: bool) -> Iterator[tuple[int, str]]:
    usual = {key: fmean([abs(step[key]) for step in first if step[key] is not None] or [0]) for key in _NAMES}
    for index, (theirs, ours) in enumerate(zip(first, second, strict=False)):
        factor = ROUNDING[precision] * (1 + index / _STEPS_TO_DOUBLE)
        for key, name in _NAMES.items():
            values = theirs[key], ours[key]
            if None in values:  # In fp16 a gradient may overflow, and the step is skipped.
                if values != (None, None) and (key, precision) != ("grad_norm", "fp16"):
                    yield index + 1, f"only one run has a finite {name}"
                continue
            share = _OF_GRADIENT if key == "grad_norm" else _OF_LOSS if by_token else _OF_A_PAIRS_LOSS
            labels = _OF_A_LABEL / max(theirs["supervised_tokens"], 1) ** 0.5 * (key == "loss")
            bound = factor * (share * max(abs(values[0]), usual[key]) + labels) + _LOGGED
            if abs(values[0] - values[1]) > bound:
                shown = "is {1:.6g} in place of {0:.6g}".format(*values)
                yield index + 1, f"the {name} {shown}, and {precision}'s rounding explains at most {bound:.2g}"
    if len(first) != len(second):
        yield min(len(first), len(second)) + 1, "one run has ended"
