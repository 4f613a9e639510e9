"""What smartpad does to a run's steps, and why it leaves the rest undone.

There is one Decision for a run. The config narrows it first, then the trainer and its model, then the probe.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from ..config.facts import RunFacts
from ..config.settings import Settings
from ..errors import ConfigError

Layout = Literal["flatten", "regroup", "host", "group_by_length"]
Transform = Literal["flatten", "regroup"]
"""`flatten` lays samples end to end. `regroup` moves a sample out of its micro-batch, also into a flattened row."""

EXACT_LAYOUTS: tuple[Transform, ...] = ("flatten", "regroup")
GROUPING_WARNING = (
    "`batching: group_by_length` changes which samples share a step, so the loss curve will not be the host's: it "
    "rises and falls with the samples' length. `auto` keeps the curve."
)

_GAINS = {
    "flatten": "each step keeps its samples, laid end to end",
    "regroup": "each step keeps its samples, and similar lengths share a micro-batch",
}


@dataclass(frozen=True)
class Decision:
    settings: Settings
    declined: Mapping[Transform, str] = field(default_factory=dict)
    """Why each of these would change the training."""
    left_alone: str | None = None
    """Why `batching: auto` keeps the host's layout, although one that the user forces would be exact."""

    def without(self, reason: str | None, *transforms: Transform) -> "Decision":
        """Decline these transforms, or all if none is named. Without a reason nothing changes. The first one stays."""
        found = dict.fromkeys(transforms or EXACT_LAYOUTS, reason) if reason else {}
        return replace(self, declined={**found, **self.declined})

    def __or__(self, other: "Decision") -> "Decision":
        return Decision(self.settings, {**other.declined, **self.declined}, self.left_alone or other.left_alone)

    @property
    def layout(self) -> Layout:
        if self.settings.batching != "auto":
            return self.settings.batching
        allowed = [layout for layout in EXACT_LAYOUTS if layout not in self.declined and not self.left_alone]
        return allowed[0] if allowed else "host"

    @property
    def lays_out(self) -> bool:
        return self.layout in EXACT_LAYOUTS

    @property
    def moves_samples(self) -> bool:
        return self.lays_out and "regroup" not in self.declined

    def checked(self) -> "Decision":
        """Raises if the settings insist on something that is declined."""
        for layout in EXACT_LAYOUTS:
            if self.settings.batching == layout and layout in self.declined:
                raise _not_exact(f"batching: {layout}", self.declined[layout], "auto or host")
        return self

    def explain(self) -> list[str]:
        return [f"batching = {self.layout}{self._why_this_layout()}"]

    def _why_this_layout(self) -> str:
        layout = self.layout
        if self.settings.batching != "auto":
            gain = {**_GAINS, "group_by_length": "similar lengths share a micro-batch"}.get(layout)
            return f", as set: {gain}" if gain else ", as set"
        if layout == "host":
            return f": {self.left_alone or '; '.join(dict.fromkeys(self.declined[each] for each in EXACT_LAYOUTS))}"
        return f": {_GAINS[layout]}" + (f" (no flattening: {self.declined['flatten']})" if layout == "regroup" else "")


def decide_on_config(facts: RunFacts, settings: Settings) -> Decision:
    if settings.batching == "group_by_length":
        _check_grouping(facts, settings)
    if reason := _keeps_host_layout(facts, settings):
        return Decision(settings).without(reason)
    compiled = "a compiled model would recompile for new shapes" if facts.compiled else None
    few_shapes = "`length_buckets` asks for few shapes" if settings.length_buckets else None
    recurrent = facts.model.recurrent and f"{facts.model.recurrent} layers do not restart at a sample's boundary"
    decision = Decision(settings, left_alone=f"{facts.own_order} orders the samples" if facts.own_order else compiled)
    return decision.without(few_shapes or recurrent, "flatten")


def _keeps_host_layout(facts: RunFacts, settings: Settings) -> str | None:
    if settings.packing:
        return "`smartpad.packing` lays out the batches"
    if facts.host_layout:
        return f"{facts.host_layout} lays out the batches"
    if facts.sharding.shards > 1:
        return "other layouts are not shown to be exact under sequence parallelism"
    if facts.stage == "kto":
        return "KTO estimates its KL term within each micro-batch"
    if facts.batch_effect:
        return f"{facts.batch_effect} makes the loss depend on the layout"
    return "`padding_side: left` asks for padded rows" if settings.padding_side == "left" else None


def _check_grouping(facts: RunFacts, settings: Settings) -> None:
    if other := "`smartpad.packing`" if settings.packing else facts.host_layout or facts.own_order:
        raise ConfigError(f"`smartpad.batching: group_by_length` cannot work with {other}. Turn one of the two off.")


def _not_exact(setting: str, reason: str, instead: str) -> ConfigError:
    return ConfigError(f"`smartpad.{setting}` cannot give the host's training here: {reason}. Use {instead}.")
