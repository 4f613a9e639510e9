"""How one run is padded."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ..hooktypes import Constraint
from .packing import Packing
from .rounding import Rounding
from .side import Side
from .strategy import Layout

_KEYS = {"kernel_multiple": "base", "hard_multiple": "hard"}
"""As the report and docs/rules.md name them."""


@dataclass(frozen=True)
class Plan:
    """How batches are padded, and why. The same on every rank."""

    enabled: bool = True
    rounding: Rounding = field(default_factory=Rounding)
    batching: Layout = "host"
    """The layout that the rules allow. The probe, which runs before the first step, may still fall back."""
    padding_side: Side = "right"
    """For training and for the evaluation loss. Prompts for generation are always padded on the left."""
    pad_token: str | None = None
    """Known once a tokenizer has been seen."""
    packing: Packing | None = None
    constraints: tuple[Constraint, ...] = ()
    reasons: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def pad_to_multiple_of(self) -> int:
        """The chosen multiple; 1 when rounding is off."""
        return self.rounding.multiple

    def leaving_padding(self, reason: str, makes_passes: bool) -> "Plan":
        """For a run in which padding may change the training. Passes of smartpad's making are probed, and aligned."""
        required = self.rounding.without_soft_rules()
        plan = self if makes_passes else replace(self, rounding=required)
        if required.multiple == 1 and not required.buckets:
            return replace(plan, reasons=(*self.reasons, f"the host's own batches get no further padding: {reason}"))
        cause = "the settings ask for that" if required is self.rounding else "the run would fail without"
        warning = (
            f"padding may change the training, because {reason}. Batches are padded to a multiple of "
            f"{required.multiple} all the same, since {cause}."
        )
        return replace(plan, warnings=(*self.warnings, warning))

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as data that `json.dumps` takes."""
        rounding = {_KEYS.get(name, name): value for name, value in asdict(self.rounding).items()}
        return {"pad_to_multiple_of": self.pad_to_multiple_of, **asdict(self), "rounding": rounding}
