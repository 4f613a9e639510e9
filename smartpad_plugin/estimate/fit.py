"""Says which GPUs a run fits, how long a sample each allows, and what to change if none does."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any

import numpy as np

from ..config.facts import RunFacts
from ..families.decoders import has_fusable_norms, has_known_sizes
from .data import Data
from .epoch import Sizing, step_size
from .gains import Gains
from .memory import GIB, Room, Side
from .remedies import remedies

USUAL_GPUS = tuple(size * GIB for size in (16, 24, 48, 80))


def as_long_as_allowed(facts: RunFacts) -> Data:
    """Stands in for data that is not read: one step of samples at the length limit, with a label at every token."""
    lengths = np.full((step_size(10**9, facts), 2 if facts.has_pairs else 1), facts.max_length)
    return Data(lengths, lengths, 0)


def on_gpus(gains: Gains, gpus: Sequence[int]) -> dict[str, Any]:
    """What `--json` has under `fits`, `memory` and `gpus`. `problem` is the verdict on a run that fits none."""
    why = _why_unknown(gains.facts)
    if why or (fit := Fit.of(gains)) is None:
        return {"memory": {"unknown": why or "the model's sizes could not be read"}}
    rows = [fit.on_gpu(size) for size in gpus]
    fits = any(row["fits"] for row in rows)
    return {"fits": fits, "memory": fit.summary(), "gpus": rows, "problem": None if fits else fit.problem(gpus)}


def _why_unknown(facts: RunFacts) -> str | None:
    if facts.tuning.uncounted:
        return f"smartpad cannot count what {facts.tuning.uncounted} takes"
    if facts.model.text and not has_known_sizes(facts.model.text):
        return f"smartpad cannot count the weights of a model of the type {facts.model.text.get('model_type')}"
    return None


@dataclass(frozen=True)
class Fit:
    gains: Gains
    stock: Side
    ours: Side

    @classmethod
    def of(cls, gains: Gains) -> "Fit | None":
        return cls(gains, *gains.sides) if gains.sides else None

    def on_gpu(self, size: int) -> dict[str, Any]:
        """A row of the table."""
        room = Room(size, self._limit)
        stock_fits, fits = self._fits(self.stock, room, self._stock_length), self._fits(self.ours, room, self._length)
        longest = self.ours.longest(room, self._prompt_share)
        return {
            "bytes": size,
            "stock_fits": stock_fits,
            "fits": fits,
            "stock_longest": self.stock.longest(room, self._prompt_share),
            "longest": longest,
            "host_ram_bytes": self._host_ram(room, self._length),
            "longest_host_ram_bytes": self._host_ram(room, longest),
            "modelled_speedup": self.gains.expected(room).in_time if fits else None,
        }

    def summary(self) -> dict[str, Any]:
        weights, facts = self.ours.weights, self.gains.facts
        is_like_llama = has_fusable_norms(facts.model.text) and self.ours.model.experts == 1
        return {
            "length": self._length,
            "weight_bytes": int(weights.resting + weights.gradients),
            "needed_bytes": self.needed(),
            "world_size": facts.ranks,
            "is_rough": not is_like_llama or bool(facts.model.with_towers or facts.tuning.zero.stage),
        }

    def needed(self, has_gaps: bool = False) -> int:
        """By the longest sample, with as little as it can take."""
        load = self.ours.load_of(self._length, self._prompt_share)
        return int(self.ours.needed(load, has_gaps)[self.ours.lowest_rung(load) : self.ours.ladder.host + 1].min())

    def fits_limit(self) -> bool:
        return self._fits(self.ours, Room(limit=self._limit), self._length)

    def problem(self, gpus: Sequence[int]) -> str:
        room, weights, is_limited = Room(max(gpus), self._limit), self.ours.weights, not self.fits_limit()
        count = f"{ranks} GPUs" if (ranks := self.gains.facts.ranks) > 1 else "one GPU"
        where = "`memory_limit`" if is_limited else f"{count}{', even' * (len(gpus) > 1)} of {room.gpu / GIB:.3g} GB"
        what = f"a {'sample' if self.ours.uses('merge') else 'micro-batch with rows'} of {self._length:,} tokens"
        needed, held = _in_gib(self.needed(not is_limited)), _in_gib(weights.resting + weights.gradients)
        available = _in_gib(room.limit if is_limited else room.capacity)
        found = list(remedies(self.ours, room, self._length, self._prompt_share)) or ["give the run more memory"]
        advice = ". Or ".join(found)
        return (
            f"This run does not fit {where}: {what} needs about {needed}, of which weights, gradients and optimizer "
            f"take {held}, and {available} are available. {advice[0].upper()}{advice[1:]}."
        )

    @property
    def _limit(self) -> float:
        limit = self.gains.strategy.settings.memory_limit
        return inf if limit == "auto" or not self.ours.uses("measure") else limit

    @cached_property
    def _samples(self) -> Data:
        data = self.gains.data
        return data.in_packs if data.in_packs and self.gains.layouts.expected == "packs" else data

    @cached_property
    def _prompt_share(self) -> float:
        """Of the longest pair's rows, if that pair also had the longest answer."""
        data, answer = self._samples, 0
        if data.lengths.shape[1] == 1 or data.ids is None:
            return 0
        longest = data.lengths.max(axis=1)
        for sample in np.argsort(-longest).tolist():
            if longest[sample] <= answer:
                break
            trie = data.trie(np.array([sample]))
            answer = max(answer, int(longest[sample]) - (trie.saved if trie else 0))
        return 1 - answer / int(longest.max())

    @cached_property
    def _stock_length(self) -> int:
        """Of the rows of its largest micro-batch."""
        return -(-self.gains.stock.outcome.largest_micro_batch // self.stock.rows)

    @cached_property
    def _length(self) -> int:
        """Of the longest sample, or of the rows of the largest micro-batch where none is split."""
        layouts, facts = self.gains.layouts, self.gains.facts
        if self.ours.uses("merge") and not (facts.packs_attend or self.gains.strategy.settings.splits_samples):
            return int(self._samples.lengths.max())
        if self.ours.uses("merge"):
            return facts.max_length or 0
        return -(-layouts.get(layouts.expected, Sizing()).outcome.largest_micro_batch // self.ours.rows)

    def _fits(self, side: Side, room: Room, length: int) -> bool:
        return side.highest_rung(side.load_of(length, self._prompt_share), room) is not None

    def _host_ram(self, room: Room, length: int) -> int:
        load = self.ours.load_of(length, self._prompt_share)
        rung = self.ours.highest_rung(load, room)
        return 0 if rung is None else int(self.ours.ladder.saves(rung).offloaded * self.ours.input_bytes(load))


def _in_gib(size: float) -> str:
    return f"{size / GIB:.3g} GiB" if size < 100 * GIB else f"{size / GIB:,.0f} GiB"
