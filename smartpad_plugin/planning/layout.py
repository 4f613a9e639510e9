"""Chooses a layout, given what stands in the way of each."""

from dataclasses import dataclass
from typing import Literal

from ..config.facts import RunFacts
from ..config.settings import Settings
from ..errors import ConfigError

Layout = Literal["flatten", "regroup", "host", "group_by_length"]
EXACT_LAYOUTS = ("flatten", "regroup")
GROUPING_WARNING = (
    "`batching: group_by_length` changes which samples share a step, so the loss curve will not be the host's: it "
    "rises and falls with the samples' length. `auto` keeps the curve."
)

_GAINS = {
    "flatten": "each step keeps its samples, laid end to end",
    "regroup": "each step keeps its samples, and similar lengths share a micro-batch",
}


@dataclass(frozen=True)
class Obstacles:
    """Why each layout cannot be used, or None where it can."""

    flatten: str | None = None
    regroup: str | None = None
    auto: str | None = None
    """Why `auto` leaves the run alone, although a layout that the user forces would be exact."""

    @classmethod
    def to_both(cls, reason: str | None) -> "Obstacles":
        return cls(reason, reason)

    def __or__(self, other: "Obstacles") -> "Obstacles":
        return Obstacles(self.flatten or other.flatten, self.regroup or other.regroup, self.auto or other.auto)


def config_obstacles(facts: RunFacts, settings: Settings) -> Obstacles:
    """What the config alone rules out."""
    if settings.batching == "group_by_length":
        _check_grouping(facts, settings)
    if settings.packing:
        return Obstacles.to_both("`smartpad.packing` lays out the batches")
    if facts.host_layout:
        return Obstacles.to_both(f"{facts.host_layout} lays out the batches")
    if facts.sharding.shards > 1:
        return Obstacles.to_both("other layouts are not shown to be exact under sequence parallelism")
    if facts.stage == "kto":
        return Obstacles.to_both("KTO estimates its KL term within each micro-batch")
    if facts.batch_effect:
        return Obstacles.to_both(f"{facts.batch_effect} makes the loss depend on the layout")
    if settings.padding_side == "left":
        return Obstacles.to_both("`padding_side: left` asks for padded rows")
    compiled = "a compiled model would recompile for new shapes" if facts.compiled else None
    recurrent = facts.model.recurrent and f"{facts.model.recurrent} layers do not restart at a sample's boundary"
    return Obstacles(
        flatten="`length_buckets` asks for few shapes" if settings.length_buckets else recurrent,
        auto=f"{facts.own_order} orders the samples" if facts.own_order else compiled,
    )


def _check_grouping(facts: RunFacts, settings: Settings) -> None:
    if other := "`smartpad.packing`" if settings.packing else facts.host_layout or facts.own_order:
        raise ConfigError(f"`smartpad.batching: group_by_length` cannot work with {other}. Turn one of the two off.")


def choose_layout(requested: str, obstacles: Obstacles) -> tuple[Layout, str]:
    """Return the layout and one line that says why, or raise if the user forced one that is ruled out."""
    if requested == "host":
        return "host", "batching = host, as set"
    if requested == "group_by_length":
        return "group_by_length", "batching = group_by_length, as set: similar lengths share a micro-batch"
    layout: Layout
    if requested != "auto":
        layout = "flatten" if requested == "flatten" else "regroup"
        if reason := getattr(obstacles, layout):
            raise ConfigError(
                f"`smartpad.batching: {layout}` cannot give the host's training here: {reason}. Use auto or host."
            )
        return layout, f"batching = {layout}, as set: {_GAINS[layout]}"
    if obstacles.auto:
        return "host", f"batching = host: {obstacles.auto}"
    if not obstacles.flatten:
        return "flatten", f"batching = flatten: {_GAINS['flatten']}"
    if not obstacles.regroup:
        return "regroup", f"batching = regroup: {_GAINS['regroup']} (no flattening: {obstacles.flatten})"
    return "host", f"batching = host: {'; '.join(dict.fromkeys((obstacles.flatten, obstacles.regroup)))}"
