"""Sets a run with smartpad beside the stock host's: in multiplications, and in modelled time."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..config.dimensions import dimensions_of
from ..config.facts import RunFacts
from ..families.decoders import missing_kernels
from ..hooktypes import ATTENTION
from ..planning.plan import Plan
from ..planning.strategy import Strategy
from ..step.ladder import Saves
from ..step.memory import Load
from ..step.work import Computed, multiplications
from .data import Data
from .epoch import Sizing, step_size
from .memory import Room, Side
from .simulate import Layout, Layouts

# Where the planner sizes the passes, about this many steps are laid out.
_PLANNED_STEPS, _MOST_PLANNED_SAMPLES = 100, 20_000
# Clipping and the optimizer's step move about this many bytes for each weight that they update.
_UPDATE_TRAFFIC = 40
# As in Qwen3.5. A flat pass takes about so many calls, each for the samples of about one length.
_OPERATORS_FOR_A_TOKEN, _CALLS_OF_A_MIXER, _USUAL_SHARE_OF_MIXERS = 0.3, 2, 0.75


class Gain(NamedTuple):
    layout: Layout
    recomputed: float
    """The share of the layers' work."""
    in_multiplications: float
    in_time: float | None
    """Modelled for an H100. None for a model of unknown sizes."""


@dataclass(frozen=True)
class Gains:
    """A `room` of None stands for a run with neither a GPU nor a limit, which plans no memory."""

    data: Data
    facts: RunFacts
    strategy: Strategy
    plan: Plan

    @cached_property
    def layouts(self) -> Layouts:
        return Layouts(self.data, self.facts, self.strategy, self.plan)

    @cached_property
    def sides(self) -> tuple[Side, Side] | None:
        """Stock's and smartpad's."""
        model = dimensions_of(self.facts)
        return (Side(self.facts, model), Side(self.facts, model, self.strategy)) if model else None

    @cached_property
    def stock(self) -> Layout:
        return self.layouts.get("stock", Sizing())

    def with_settings(self, **changes: Any) -> "Gains":
        return replace(
            self, strategy=replace(self.strategy, settings=self.strategy.settings.model_copy(update=changes))
        )

    def expected(self, room: Room | None) -> Gain:
        return self._of(self.layouts.get(self.layouts.expected, self._sizing(room)), room)

    def all(self, room: Room | None) -> list[Gain]:
        return [self._of(layout, room) for layout in self.layouts.all(self._sizing(room))]

    def _sizing(self, room: Room | None) -> Sizing:
        if room is None or self.sides is None:
            return Sizing()
        samples = _PLANNED_STEPS * step_size(len(self.data.lengths), self.facts)
        return Sizing(self.sides[1].planner(room), min(samples, _MOST_PLANNED_SAMPLES))

    def _of(self, layout: Layout, room: Room | None) -> Gain:
        by_host = float(self.facts.expected.model.checkpointing != "off")
        name, stock_work = layout.outcome.layout, self._work(self.stock, by_host)
        if self.sides is None:
            return Gain(layout, by_host, stock_work / self._work(layout, by_host), None)
        stock, ours = self.sides
        side = stock if name in ("stock", "host") and name != self.layouts.expected else ours
        saves = self._saves(side, layout, room)
        kept = np.average([own.kept for own in saves], weights=[load.positions for load in layout.loads])
        recomputed = 1 - float(kept) / side.ladder.layers
        in_time = self._stock_seconds / self._seconds(side, layout, saves)
        return Gain(layout, recomputed, stock_work / self._work(layout, recomputed), in_time)

    @cached_property
    def _stock_seconds(self) -> float:
        assert self.sides is not None
        return self._seconds(self.sides[0], self.stock, self._saves(self.sides[0], self.stock, None))

    def _saves(self, side: Side, layout: Layout, room: Room | None) -> list[Saves]:
        """For each of its loads."""
        ladder = side.ladder
        if room is None or not side.uses("measure"):
            return [ladder.saves(ladder.host)] * len(layout.loads)
        planner = replace(side.planner(room), granted=self.stock.outcome.largest_micro_batch)
        return [ladder.saves(planner.choose(load).rung) for load in layout.loads]

    def _work(self, layout: Layout, recomputed: float) -> float:
        """For each real token."""
        outcome = layout.outcome
        computed = Computed(outcome.positions_per_step, recomputed, outcome.logits_per_step, outcome.scores_per_step)
        return multiplications(self.facts, computed) / outcome.tokens_per_step

    def _seconds(self, side: Side, layout: Layout, saves: list[Saves]) -> float:
        """For each real token. What the ranks send each other is left out."""
        costs, outcome, planned = side.costs, layout.outcome, zip(layout.loads, saves, strict=True)
        in_layers = sum(costs.seconds(load, own, side.ladder.layers, self._in_loops(load)) for load, own in planned)
        in_passes = in_layers + sum(map(costs.output_seconds, layout.loads))
        share_of_a_step = sum(load.positions for load in layout.loads) / outcome.positions_per_step
        update = side.weights.trained * self.facts.ranks * _UPDATE_TRAFFIC / costs.rates.bytes
        return (in_passes / share_of_a_step + update) / outcome.tokens_per_step

    def _in_loops(self, load: Load) -> float:
        """The operators of a forward pass in recurrent layers that lack their kernels, and so loop over a sample."""
        length, calls = 2 * load.attended / load.positions, min(load.samples, _CALLS_OF_A_MIXER)
        return self._looping_layers * calls * length * _OPERATORS_FOR_A_TOKEN

    @cached_property
    def _looping_layers(self) -> int:
        config = self.facts.model.text
        kinds = config.get("layer_types")
        if not (self.sides and missing_kernels(config)):
            return 0
        if isinstance(kinds, list):
            return sum(str(kind) not in ATTENTION for kind in kinds)
        return round(self.sides[0].model.layers * _USUAL_SHARE_OF_MIXERS)
