"""Cuts one rank's samples into passes, from their lengths and trie alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from ..arrays import Ints
from ..planning.rounding import Rounding, round_up
from ..samples.trie import KEY_COST, Trie
from . import partition
from .prefixes import Line, order_by_prefix, rows_of
from .sizes import into_sizes, size_for, usable_sizes

AllReduceMax = Callable[[Sequence[int]], Sequence[int]]
"""Gives the highest value that any rank has for each entry."""

# How many positions of padding a pass of padded rows takes on to save one pass.
_PASS_COST = 256
# Where the layers get a flat row, padding costs only behind them: this many of its positions cost as much as a token.
_PADDING_PER_TOKEN = 4
# Of the tokens of packs, the most padding that a soft rule may add.
_PADDING_OF_PACKS = 0.004


@dataclass(frozen=True)
class PassPlan:
    """One pass, as planned."""

    samples: list[int]
    """Empty for a pass that only keeps the ranks in step."""
    width: int | None
    """Of the padded rows that the trainer gets. None gives it one flat row."""
    flat_length: int | None
    """Of the one row that the model's layers get. None gives them the padded rows."""
    trie: Trie | None = None
    """Of the pass's rows, if they share anything."""
    unshared_length: int | None = None
    """Of the flat row that the trainer then gets, which holds every sample whole."""
    ends: Ints | None = None
    """How many tokens at the end of each row the trainer gets. None gives it all."""
    memory_positions: int = 0
    """The memory that it takes behind the layers, for gathered keys or with a vision tower, in positions."""

    @property
    def shared(self) -> int:
        return self.trie.saved if self.trie else 0

    def positions(self, rows_per_sample: int) -> int:
        """How many the layers compute."""
        return self.flat_length or self.size(rows_per_sample)

    def outputs(self, rows_per_sample: int) -> int:
        """How many the trainer gets, and so the output layer, unless that skips those without a label."""
        padded = rows_per_sample * len(self.samples) * (self.width or 0)
        return padded or self.unshared_length or self.positions(rows_per_sample)

    def attended(self, lengths: Ints) -> float:
        """The pairs of a query and a key that it sees, in one head. `lengths` are those of its rows."""
        if self.flat_length is None:
            return len(lengths) * (self.width or 0) ** 2 / 2
        return float(lengths @ lengths - (self.trie.shared @ self.trie.shared if self.trie else 0)) / 2

    def size(self, rows_per_sample: int) -> int:
        """What the budget counts: the most positions that any part of the model holds."""
        padded = rows_per_sample * len(self.samples) * (self.width or 0)
        return max(padded, self.flat_length or 0, self.memory_positions)


@dataclass(frozen=True)
class HostBatchStats:
    """The host's own micro-batches of a step, in positions."""

    largest: int
    padding: int


@dataclass(frozen=True)
class StepLayout:
    """In each method, `lengths` has a line for each sample and a column for each of its rows."""

    rounding: Rounding
    flatten: bool
    host_multiple: int = 1
    trie: Trie | None = None
    """What this step's rows share."""
    ends: Ints | None = None
    """Like `lengths`: how many tokens at the end of each row of a pair the loss reads. None stands for all."""
    full_logits: bool = True
    """Whether every position that the trainer gets has logits."""
    patches: Ints | None = None
    """How many positions a vision tower computes for each sample. They count against the budget as tokens do."""
    fixed_sizes: Sequence[int] = ()
    """If there are any, the only lengths for a flat row."""
    shares: bool | Literal["auto"] = False
    """As `share_prefixes`. `plan_step` reads it, and fills in `trie`, `ends`, `patches` and `padded_sizes`."""
    padded_sizes: Sequence[int] = ()
    """The positions of each of the host's micro-batches, where those were packs."""
    square: int = 49_152
    """The length of a sample for which attention is as much work as all else."""
    shared_cost: float = KEY_COST
    """What a shared token counts against the budget. A mixer holds every copy of it."""

    def one_pass(self, lengths: Ints, cap: int) -> PassPlan:
        """All samples together. `cap` is the size of the micro-batch that they came in."""
        return self._pass(lengths, list(range(len(lengths))), self.rounding, cap)

    def as_many_as_drawn(self, lengths: Ints, sizes: Sequence[int]) -> list[PassPlan]:
        """A pass for each of the host's micro-batches, which held `sizes` samples. None is above its largest."""
        rows, rounding = lengths.shape[1], self.rounding
        if self.padded_sizes:
            drawn = self.drawn(lengths, sizes)
            return self._rounded(lengths, partition.as_drawn(sizes), drawn.largest, drawn.padding)
        widths = [rounding.length(length) for length in lengths.max(axis=1).tolist()]

        def padded_size(group: list[int]) -> int:
            return int(rows * len(group) * max(widths[sample] for sample in group))

        if self.patches is not None:  # No other split is sure to hold neither more tokens nor more patches.
            groups = partition.as_drawn(sizes)
        elif self.trie and len(set(sizes)) == 1:
            groups = order_by_prefix(lengths, self.trie, np.array(widths)).samples.reshape(len(sizes), -1).tolist()
        elif self.flatten and rows == 1:
            cap = max(map(padded_size, partition.as_drawn(sizes)))
            groups = partition.balance(lengths[:, 0].tolist(), sizes)
            return [self._pass(lengths, group, rounding, cap) for group in groups]
        else:
            regroup = partition.regroup_keeping_sizes if rows == 2 or rounding.buckets else partition.regroup
            groups = regroup(widths, sizes)
        return [self._pass(lengths, group, rounding, padded_size(group)) for group in groups]

    def drawn(self, lengths: Ints, sizes: Sequence[int]) -> HostBatchStats:
        groups, rows = partition.as_drawn(sizes), lengths.shape[1]
        if self.padded_sizes:
            tokens, fullest = int(lengths.sum()), max(int(lengths[group].sum()) for group in groups)
            padding = min(sum(self.padded_sizes) - tokens, int(_PADDING_OF_PACKS * tokens))
            return HostBatchStats(round_up(max(*self.padded_sizes, fullest), self.rounding.kernel_multiple), padding)
        widths = [round_up(int(lengths[group].max()), self.host_multiple) for group in groups]
        aligned = [round_up(width, self.rounding.kernel_multiple) for width in widths]
        largest = max(size * width for size, width in zip(sizes, aligned, strict=True))
        return HostBatchStats(rows * largest, rows * int(np.dot(sizes, widths)) - int(lengths.sum()))

    def merged(
        self, lengths: Ints, sizes: Sequence[int], budget: int, drawn: HostBatchStats, all_reduce_max: AllReduceMax
    ) -> list[PassPlan]:
        """Few passes within `budget`. Ranks that have equal `sizes`, budgets and `drawn.largest` get equally many.

        Packs need no equal `sizes`, and have none once they are traded. A rank with too few samples gets empty passes.
        """
        if self.padded_sizes:
            groups = self._flat_groups(lengths, budget, all_reduce_max, sizes if budget >= drawn.largest else ())
            return self._rounded(lengths, groups, budget, drawn.padding)
        if self.fixed_sizes:
            tokens = lengths[:, 0].tolist()
            (count,) = all_reduce_max([len(partition.fill(tokens, usable_sizes(self.fixed_sizes, budget)[0]))])
            sized = into_sizes(tokens, self.fixed_sizes, budget, self.rounding.kernel_multiple, count)
            return [PassPlan(group, None, size) for size, group in sized]
        if self.flatten and lengths.shape[1] == 1:
            groups = self._flat_groups(lengths, budget, all_reduce_max)
        else:
            groups = self._rows(lengths, sizes, budget, all_reduce_max)
        if len(groups) > len(sizes) and budget >= drawn.largest:
            return self.as_many_as_drawn(lengths, sizes)
        return self._rounded(lengths, groups, budget, drawn.padding)

    def _rounded(self, lengths: Ints, groups: partition.Groups, budget: int, most_padding: int) -> list[PassPlan]:
        """A soft rule, such as head alignment, gives way where it would pass the budget or the host's padding."""
        rows, padding, passes = lengths.shape[1], -int(lengths.sum()), []
        for group in groups:
            planned = self._pass(lengths, group, self.rounding, budget)
            passes.append(planned if planned.size(rows) <= budget else self._pass(lengths, group, self._firm, budget))
            padding += passes[-1].positions(rows) + passes[-1].shared
        return (
            passes if padding <= most_padding else [self._pass(lengths, group, self._firm, budget) for group in groups]
        )

    @cached_property
    def _firm(self) -> Rounding:
        return replace(self.rounding, multiple=self.rounding.kernel_multiple)

    def _capacity(self, budget: int) -> int:
        return max(budget - budget % self.rounding.kernel_multiple, 1)

    def _patches(self, lengths: Ints) -> Ints:
        return np.zeros_like(lengths[:, 0]) if self.patches is None else self.patches

    def _line(self, lengths: Ints, widths: Ints, kinds: Ints | None = None) -> Line:
        line = order_by_prefix(lengths, self.trie, widths, kinds)
        return replace(line, tokens=line.tokens + self._patches(lengths)[line.samples])

    def _flat_groups(
        self, lengths: Ints, budget: int, all_reduce_max: AllReduceMax, packs: Sequence[int] = ()
    ) -> partition.Groups:
        """`packs` are the sizes of micro-batches within the budget, which may be fuller than any that are found."""
        tokens = (lengths[:, 0] if self.patches is None else lengths[:, 0] + self.patches).tolist()
        capacity = self._capacity(budget)
        if self.trie is None:
            groups = partition.fill_evenly(tokens, capacity)
        else:
            line = self._line(lengths, lengths[:, 0])
            reach = line.reach(capacity, 1 if self.full_logits else self.shared_cost)
            counts = partition.cut_into_rows([0] * len(tokens), capacity, _PASS_COST + line.between, reach)
            groups = [line.samples[group].tolist() for group in partition.as_drawn(counts)]
        are_even = self.trie is None
        if 0 < len(packs) < len(groups):
            groups, are_even = partition.as_drawn(packs), False
        (count,) = all_reduce_max([len(groups)])
        if are_even and count == len(groups):
            return groups
        if self.trie:
            return partition.halve(tokens, groups, count)
        return partition.spread(tokens, groups, count, capacity)

    def _rows(self, lengths: Ints, sizes: Sequence[int], budget: int, all_reduce_max: AllReduceMax) -> partition.Groups:
        """All ranks cut at the same places, because TRL gathers a value for each pair of a pass."""
        rows, longest = lengths.shape[1], (lengths if self.ends is None else self.ends).max(axis=1)
        # A pair weighs one over the size of its micro-batch, and the trainer takes a plain mean over a pass.
        kinds = np.repeat(sizes, sizes) if rows == 2 else np.zeros_like(longest)
        line = self._line(lengths, longest, kinds)
        kinds = -kinds[line.samples]
        reach = np.minimum(line.reach(self._capacity(budget), self.shared_cost), kinds.searchsorted(kinds, "right"))
        own = np.concatenate([longest[line.samples], line.between, -reach])
        longest, between, back = np.array(all_reduce_max(own.tolist())).reshape(3, -1)
        widths = [rows * round_up(length, self.rounding.kernel_multiple) for length in longest.tolist()]
        costs = (_PASS_COST + between) * (_PADDING_PER_TOKEN if self.flatten else 1)
        counts = partition.cut_into_rows(widths, budget, costs, -back)
        return [line.samples[group].tolist() for group in partition.as_drawn(counts)]

    def _pass(self, lengths: Ints, group: list[int], rounding: Rounding, cap: int) -> PassPlan:
        if not group:
            return PassPlan(group, None, round_up(2, rounding.kernel_multiple))
        planned = self._pass_of_text(lengths, group, rounding, cap)
        if self.patches is None:
            return planned
        of_text = planned.memory_positions or int(lengths[group].sum())
        return replace(planned, memory_positions=of_text + int(self.patches[group].sum()))

    def _pass_of_text(self, lengths: Ints, group: list[int], rounding: Rounding, cap: int) -> PassPlan:
        own, rows = lengths.take(group, axis=0), lengths.shape[1]
        if not self.flatten:
            return PassPlan(group, rounding.batch_length(int(own.max()), not np.ptp(own)), None)
        tokens, trie = int(own.sum()), self.trie and self.trie.of(rows_of(group, rows))
        if self.fixed_sizes:
            return PassPlan(group, None, size_for(tokens, self.fixed_sizes, rounding.kernel_multiple))
        planned = PassPlan(group, None, rounding.flat_length(tokens - (trie.saved if trie else 0), cap))
        if trie and trie.saved:
            planned = replace(planned, trie=trie, memory_positions=tokens - int(trie.saved * (1 - self.shared_cost)))
        # A loss over pairs needs rows, so there only the layers get a flat row.
        if self.ends is not None:
            ends = self.ends[group].T.ravel()
            return replace(planned, width=round_up(int(ends.max()), rounding.kernel_multiple), ends=ends)
        if rows == 2:
            return replace(planned, width=rounding.length(int(own.max())))
        if planned.trie is None:
            return planned
        whole = round_up(tokens, rounding.kernel_multiple)
        memory = whole if self.full_logits else planned.memory_positions
        return replace(planned, unshared_length=whole, memory_positions=memory)
