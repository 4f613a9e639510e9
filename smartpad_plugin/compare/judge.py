"""Says whether two runs trained alike, as far as their precision can show."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np

Run = Mapping[str, Any]

# How much each precision rounds, against bf16. In float32, most of that is the order of sums.
ROUNDING = {"float32": 0.02, "tf32": 0.25, "fp16": 0.25, "bf16": 1.0, "fp8": 4.0, "int8": 4.0}
NAMES = {"loss": "loss", "grad_norm": "gradient norm", "gradient": "gradient"}
# The bounds at the first step in bf16. A pair's loss is a difference of long sums, and shows more of their rounding.
_BY_TOKEN, _OF_PAIRS = {"loss": 0.002, "grad_norm": 0.1}, 0.3
# No bound passes these shares, so that half a gradient, or a loss that is stuck, is never taken for rounding.
_MOST_OF_GRADIENT, _MOST = 0.25, 0.3
# One label's loss may be this far off. A mean over n labels is off by 1/√n of that.
_OF_A_LABEL = 0.2
# Rounding changes the weights, and training amplifies that.
_STEPS_TO_DOUBLE = 10
# transformers 4 logs four decimals.
_LOGGED = 1e-4
# Beyond its bound, a difference is no rounding if it is this many times stock's own, up to some steps later.
_ABOVE_OWN_ROUNDING, _LATER_STEPS = 3, 2


class Verdict(NamedTuple):
    result: Literal["same", "different", "not judged"]
    step: int | None
    """The first that differs."""
    summary: str


class Excuse(NamedTuple):
    """Why two runs need not agree, from a step on."""

    reason: str
    step: int = 1


class Gap(NamedTuple):
    """Between two runs, in one of `NAMES`. That of the gradient is a share of the first run's."""

    step: int
    key: str
    size: float
    bound: float
    what: str

    @property
    def is_wide(self) -> bool:
        return self.size > self.bound


class _Fault(NamedTuple):
    """A difference that no rounding explains."""

    step: int
    what: str
    excusable: bool = True


class Judge:
    """`by_token` is for a loss that is a mean over labels. Any other is too noisy to go by, so its gradient decides."""

    def __init__(self, first: Run, second: Run, by_token: bool) -> None:
        self._first, self._second, self._by_token = first["steps"], second["steps"], by_token
        self._precision = max((first["precision"], second["precision"]), key=ROUNDING.__getitem__)
        self._gaps = list(self._gaps_to(self._second))

    def largest(self) -> dict[str, dict[str, float]]:
        """For each of `NAMES`, the difference that comes nearest to its bound, or passes it the furthest."""
        by_key = {gap.key: gap for gap in sorted(self._gaps, key=lambda gap: gap.size / gap.bound)}
        found = (by_key[key] for key in NAMES if key in by_key)
        return {gap.key: {"step": gap.step, "difference": gap.size, "bound": gap.bound} for gap in found}

    def verdict(self, excuse: Excuse | None, run_with_other_rounding: Callable[[], Run]) -> Verdict:
        """The first run is repeated with other rounding only if a bound is passed."""
        faults, wide = list(self._faults()), [gap for gap in self._gaps if gap.is_wide]
        excused = excuse.step if excuse else np.inf
        open_faults = [fault for fault in faults if fault.step < excused or not fault.excusable]
        open_gaps = [gap for gap in wide if gap.step < excused]
        if open_gaps and not (open_faults and open_faults[0].step <= open_gaps[0].step):
            own = list(self._gaps_to(run_with_other_rounding()["steps"]))
            open_faults += [self._as_fault(gap) for gap in open_gaps if not _is_explained(gap, own)]
        if open_faults:
            step, what, _ = min(open_faults, key=lambda fault: fault.step)
            return Verdict("different", step, f"The training DIFFERS at step {step}: {what}.")
        if open_gaps:
            return Verdict("not judged", None, self._too_noisy(open_gaps[0]))
        if excuse and (faults or wide):
            return Verdict("not judged", None, f"The curves are not meant to match: {excuse.reason}")
        if missing := self._why_no_agreement():
            return Verdict("not judged", None, f"There is too little to judge: {missing}.")
        *first, last = (NAMES[key] for key in self.largest())
        agree = f"{', '.join(first)} and {last} agree" if first else "the loss agrees"
        return Verdict("same", None, f"The training is the same: {agree}, within {self._precision}'s rounding.")

    def _as_fault(self, gap: Gap) -> _Fault:
        return _Fault(gap.step, f"{gap.what}, which {self._precision}'s rounding does not explain")

    def _too_noisy(self, gap: Gap) -> str:
        agreed = f"The runs agree before step {gap.step}. There" if gap.step > 1 else "At step 1"
        return (
            f"{agreed} {gap.what}, but {self._precision}'s rounding alone moves the first run about as far, so that "
            "cannot be judged. Larger steps, a lower learning rate or float32 make the test sharper."
        )

    def _why_no_agreement(self) -> str | None:
        losses = [step["loss"] for step in self._first]
        if None in losses:
            return f"neither run has a finite loss at step {losses.index(None) + 1}"
        if not any(losses):
            return "both runs logged a loss of 0 throughout"
        if not (self._by_token or "gradient" in self.largest()):
            return "this loss rounds too much to go by, and no gradient could be compared"
        return None

    def _faults(self) -> Iterator[_Fault]:
        # In fp16 a gradient may overflow now and then, and the step is skipped.
        overflows = self._precision == "fp16" and any(step["grad_norm"] for step in self._second)
        for step, (theirs, ours) in enumerate(zip(self._first, self._second, strict=False), 1):
            for key in ("loss",) if overflows else _BY_TOKEN:
                if (theirs[key] is None) != (ours[key] is None):
                    yield _Fault(step, f"only one run has a finite {NAMES[key]}", excusable=ours[key] is not None)
            # In 16 bits, a few labels among many change the loss by less than rounding does.
            if (labels := theirs["supervised_tokens"]) and labels != ours["supervised_tokens"]:
                yield _Fault(step, f"{ours['supervised_tokens']:,} tokens have a label in place of {labels:,}")
        if len(self._first) != len(self._second):
            yield _Fault(min(len(self._first), len(self._second)) + 1, "one run has ended")

    def _gaps_to(self, second: Sequence[Run]) -> Iterator[Gap]:
        first = self._first
        usual = {key: fmean([abs(step[key]) for step in first if step[key] is not None] or [0]) for key in _BY_TOKEN}
        for step, (theirs, ours) in enumerate(zip(first, second, strict=False), 1):
            factor = ROUNDING[self._precision] * 2 ** min((step - 1) / _STEPS_TO_DOUBLE, 100)
            for key in (key for key in _BY_TOKEN if None not in (theirs[key], ours[key])):
                share = min(factor * (_BY_TOKEN[key] if self._by_token else _OF_PAIRS), _MOST)
                labels = theirs["supervised_tokens"] * (key == "loss")
                of_labels = factor * _OF_A_LABEL / labels**0.5 if labels else 0
                bound = share * max(abs(theirs[key]), usual[key]) + of_labels + _LOGGED
                what = f"the {NAMES[key]} is {ours[key]:.6g} in place of {theirs[key]:.6g}"
                yield Gap(step, key, abs(theirs[key] - ours[key]), bound, what)
            if (theirs["grad_norm"] is None) != (ours["grad_norm"] is None):
                continue
            expected, found = _gradient(theirs), _gradient(ours)
            if expected is not None and found is not None and expected.any():
                error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
                bound = _MOST_OF_GRADIENT * min(factor, 1)
                yield Gap(step, "gradient", error, bound, f"the gradient is {error:.1%} off")


def _gradient(step: Run) -> Any:
    """Its sketch, at the size that it had before any clipping. None if there is none."""
    if step.get("sketch") is None:
        return None
    sketch = np.array(step["sketch"])
    return sketch * step["grad_norm"] / np.linalg.norm(sketch) if step["grad_norm"] and sketch.any() else sketch


def _is_explained(gap: Gap, own: Sequence[Gap]) -> bool:
    """By the gaps between the first run and itself with other rounding."""
    near = (other.size for other in own if other.key == gap.key and other.step <= gap.step + _LATER_STEPS)
    return gap.size <= _ABOVE_OWN_ROUNDING * max(near, default=0)
