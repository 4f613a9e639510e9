"""Estimates a run's memory from its config, by the costs and the planner that training uses."""

from bisect import bisect
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from typing import NamedTuple

import numpy as np

from ..config.dimensions import Dimensions
from ..config.facts import RunFacts
from ..families.decoders import has_fusable_norms
from ..planning.strategy import CHECKPOINTING, Feature, Strategy
from ..step.costs import H100, Costs, lora_of, rates_of
from ..step.ladder import Ladder, ladder_of
from ..step.memory import Bytes, Load, MemoryModel
from ..step.planner import Planner
from ..trainer.memory.limits import MemoryLimits
from .weights import Weights, weights_of

GIB = 2**30
# CUDA's context takes this much of a GPU.
CONTEXT_BYTES = 10**9
# For each GPU. Training pins at most 80% of what is free.
HOST_RAM = 128 * GIB
_PINNABLE = 0.8 * HOST_RAM
_LONGEST_SOUGHT = 10**7
# When it is about to run out, the allocator's gaps still take these shares of the weights, and of a pass's tensors.
_GAP_OF_WEIGHTS, _GAP_IN_A_PASS = 0.005, 0.14
# The optimizer's state is put into the blocks that the first logits have left. That wastes this share of its size.
_GAP_OF_STATE = 0.3
# What the planner has come to allow for gaps after some steps.
_USUAL_GAP = 0.15


class Room(NamedTuple):
    """In bytes."""

    gpu: float = inf
    limit: float = inf
    """`memory_limit`."""

    @property
    def capacity(self) -> float:
        return self.gpu - CONTEXT_BYTES


@dataclass(frozen=True)
class Side:
    """One run of a config: the stock host's if it has no `strategy`, and otherwise smartpad's."""

    facts: RunFacts
    model: Dimensions
    strategy: Strategy | None = None

    def uses(self, feature: Feature) -> bool:
        return feature in self._features

    @cached_property
    def _features(self) -> frozenset[Feature]:
        return self.strategy.features if self.strategy else frozenset()

    @cached_property
    def weights(self) -> Weights:
        return weights_of(self.facts, self.model)

    @cached_property
    def ladder(self) -> Ladder:
        kept_by_host = self.model.layers * (self.facts.expected.model.checkpointing == "off")
        return ladder_of(self.model.layers, kept_by_host, *map(self.uses, CHECKPOINTING))

    @cached_property
    def costs(self) -> Costs:
        facts, tuning, adapter = self.facts, self.facts.tuning, self.facts.tuning.adapter
        fuses = tuning.own_kernels or (self.uses("fuse") and tuning.activation_bytes == 2)
        weight_bytes = min(tuning.weight_bytes, tuning.activation_bytes) if tuning.zero.stage else tuning.weight_bytes
        return Costs(
            self.model,
            rates_of("cuda", H100, tuning.activation_bytes),
            tuning.activation_bytes,
            4 if tuning.wide_tables else weight_bytes,  # The hidden states have the embedding's type.
            lora=lora_of(fuses, not adapter.dora, tuning.weight_bytes) if adapter else None,
            reference=tuning.reference,
            eager=facts.expected.model.attention == "eager",
            rank=adapter.rank if adapter else 0,
            dropout=bool(adapter and adapter.dropout),
            fused_norms=self.uses("fuse") and has_fusable_norms(facts.model.text),
            logit_bytes=tuning.logit_bytes,
        )

    @property
    def rows(self) -> int:
        """Of its smallest pass."""
        return (1 if self.uses("merge") else self.facts.micro_batch) * (2 if self.facts.has_pairs else 1)

    def load_of(self, length: int, prompt_share: float) -> Load:
        """Of its smallest pass, with all rows at this length. Only a pair's prompt is taken to have no label."""
        facts, rows, prompt = self.facts, self.rows, int(prompt_share * length)
        positions = logits = rows * length
        chunked = facts.tuning.chunks_logits or (self.uses("skip") and not facts.has_pairs)
        if self.uses("skip"):
            logits = rows if facts.stage == "rm" else logits - rows * prompt
        if facts.has_pairs and self.uses("share"):
            positions -= rows // 2 * prompt
        # A padded row has a mask, of which a layer makes a copy in the type of its scores.
        is_masked = not (facts.tuning.skips_masked or self.uses("flatten"))
        masks = is_masked * rows * length**2
        degree = facts.sharding.shards if facts.sharding.in_effect or self.uses("shard") else 1
        own = positions // degree, rows * length**2 / 2 / degree, logits // degree * facts.makes_logits
        return Load({}, *own, chunked, masks // degree, size=positions)

    def needed(self, load: Load, has_gaps: bool) -> Bytes:
        """On each rung, with the weights."""
        weights, facts, phases = self.weights, self.facts, self.costs.phases(load, self.ladder)
        has_earlier_pass = facts.accumulation > 1 or (facts.micro_batch > 1 and self.uses("merge"))
        at_output, copies = phases.at_output, weights.copies
        in_layers = phases.in_layers + weights.in_layers + load.known_bytes * facts.tuning.activation_bytes
        if has_gaps:
            at_output, in_layers = self._with_gaps_at_output(at_output, load), in_layers * (1 + _GAP_IN_A_PASS)
            copies = max(copies, _GAP_OF_STATE * weights.state * (not load.chunked))  # They are gone by the peak.
        at_output = at_output + copies + weights.at_output + weights.gradients * has_earlier_pass
        in_step = np.maximum(at_output, np.maximum(in_layers, weights.in_update) + weights.gradients)
        return weights.resting * (1 + _GAP_OF_WEIGHTS * has_gaps) + in_step

    def _with_gaps_at_output(self, peaks: Bytes, load: Load) -> Bytes:
        """A small tensor may split a free block of float32 logits. That block then holds only some layer inputs."""
        usual, logits = peaks * (1 + _GAP_IN_A_PASS), load.logits * self.model.words
        if load.chunked or self.facts.has_pairs:
            return usual
        in_logits = logits * self.costs.logit_bytes
        return np.maximum(usual, in_logits + 4 * logits + (peaks - in_logits) / 2)

    def lowest_rung(self, load: Load) -> int:
        """That the host's RAM allows."""
        return max(self.ladder.lowest, self.ladder.layers - int(_PINNABLE // max(self.input_bytes(load), 1)))

    def input_bytes(self, load: Load) -> float:
        """Of one layer."""
        return load.positions * self.costs.state_bytes

    def highest_rung(self, load: Load, room: Room) -> int | None:
        """That fits, up to the host's own. None if none does."""
        limit, lowest = room.limit if self.uses("measure") else inf, self.lowest_rung(load)
        fitting = (self.needed(load, True) <= room.capacity) & (self.needed(load, False) <= limit)
        (found,) = fitting[lowest : self.ladder.host + 1].nonzero()
        return lowest + int(found[-1]) if len(found) else None

    def longest(self, room: Room, prompt_share: float) -> int:
        """To three digits. 0 if the weights leave no room."""

        def is_too_long(length: int) -> bool:
            return self.highest_rung(self.load_of(length, prompt_share), room) is None

        found = bisect(range(1, _LONGEST_SOUGHT), False, key=is_too_long)
        return found - found % 10 ** max(len(str(found)) - 3, 0)

    def planner(self, room: Room) -> Planner:
        """As training has it after some steps. It is yet to be told what is `granted`."""
        weights, limits = self.weights, MemoryLimits(room.limit, seen_gap=_USUAL_GAP)
        held = int(weights.resting + weights.copies + weights.at_output)
        limits.begin(0, held, room.capacity, to_come=0)
        can_redo = not (self.facts.tuning.zero.stage or self.uses("shard"))
        growth = inf if room == Room() else limits.growth(can_redo) - held
        costs = self.costs
        if self.facts.tuning.on_cpu and room.gpu == inf:  # There a launch is worth few tokens, so passes stay smaller.
            costs = replace(costs, rates=rates_of("cpu", None, costs.activation_bytes))
        planner = Planner(costs, self.ladder, limits.hard - held, growth, 0, gap=limits.gap, trusts_estimates=True)
        return replace(planner, memory=MemoryModel(int(weights.gradients)))
