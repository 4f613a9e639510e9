"""Says whether two runs trained alike, as far as their precision can show."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple

Run = Mapping[str, Any]

# How much each precision rounds, against bf16. In float32, most of that is the order of sums.
ROUNDING = {"float32": 0.02, "tf32": 0.25, "fp16": 0.25, "bf16": 1.0, "fp8": 4.0, "int8": 4.0}
# The bounds at the first step in bf16. A pair's loss is a difference of long sums, and shows more of their rounding.
_BY_TOKEN, _OF_PAIRS = {"loss": 0.002, "grad_norm": 0.1}, 0.3
# One label's loss may be this far off. A mean over n labels is off by 1/√n of that.
_OF_A_LABEL = 0.2
# Rounding changes the weights, and training amplifies that.
_STEPS_TO_DOUBLE = 10
# transformers 4 logs four decimals.
_LOGGED = 1e-4
_NAMES = {"loss": "loss", "grad_norm": "gradient norm"}


class Verdict(NamedTuple):
    result: Literal["same", "different", "not judged"]
    step: int | None
    """The first that differs."""
    summary: str


class Excuse(NamedTuple):
    """Why two runs need not agree, from a step on."""

    reason: str
    step: int = 1


class _Difference(NamedTuple):
    step: int
    what: str
    excusable: bool = True


def judge(runs: Sequence[Run], by_token: bool, excuse: Excuse | None) -> Verdict:
    """`by_token` is for a loss that is a mean over labels."""
    precision = max((run["precision"] for run in runs), key=ROUNDING.__getitem__)
    first, second = (run["steps"] for run in runs)
    found = list(_differences(first, second, precision, by_token))
    for difference in found:
        if not (excuse and difference.excusable and difference.step >= excuse.step):
            return Verdict(
                "different", difference.step, f"The training DIFFERS at step {difference.step}: {difference.what}."
            )
    if found and excuse:
        return Verdict("not judged", None, f"The curves are not meant to match: {excuse.reason}")
    if all(step["loss"] is None for step in first):
        return Verdict("not judged", None, "There is nothing to judge: neither run logged a finite loss.")
    agree = "loss and gradient norm agree" if any(step["grad_norm"] for step in first) else "the loss agrees"
    return Verdict("same", None, f"The training is the same: {agree} at every step, within {precision}'s rounding.")


def _differences(first: list[Run], second: list[Run], precision: str, by_token: bool) -> Iterator[_Difference]:
    usual = {key: fmean([abs(step[key]) for step in first if step[key] is not None] or [0]) for key in _NAMES}
    # In fp16 a gradient may overflow now and then, and the step is skipped.
    overflows = precision == "fp16" and any(step["grad_norm"] for step in second)
    for step, (theirs, ours) in enumerate(zip(first, second, strict=False), 1):
        factor = ROUNDING[precision] * 2 ** min((step - 1) / _STEPS_TO_DOUBLE, 100)
        labels = theirs["supervised_tokens"]
        for key, name in _NAMES.items():
            values = theirs[key], ours[key]
            if None in values:
                if values != (None, None) and not (overflows and key == "grad_norm"):
                    yield _Difference(step, f"only one run has a finite {name}", excusable=ours[key] is not None)
                continue
            share = _BY_TOKEN[key] if by_token else _OF_PAIRS
            of_labels = _OF_A_LABEL / labels**0.5 if labels and key == "loss" else 0
            bound = factor * (share * max(abs(values[0]), usual[key]) + of_labels) + _LOGGED
            if abs(values[0] - values[1]) > bound:
                shown = "is {1:.6g} in place of {0:.6g}".format(*values)
                yield _Difference(step, f"the {name} {shown}, and {precision}'s rounding explains at most {bound:.2g}")
        # In 16 bits, a few labels among many change the loss by less than rounding does.
        if labels and labels != ours["supervised_tokens"]:
            yield _Difference(step, f"{ours['supervised_tokens']:,} tokens have a label in place of {labels:,}")
    if len(first) != len(second):
        yield _Difference(min(len(first), len(second)) + 1, "one run has ended")
