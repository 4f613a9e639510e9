import tracemalloc
from functools import cache
from itertools import combinations, pairwise
from math import inf
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smartpad_plugin.planning.buckets import batch_widths, choose_buckets
from smartpad_plugin.planning.rounding import Rounding
from smartpad_plugin.step import partition


@st.composite
def steps(draw):
    rows = draw(st.integers(1, 5))
    sizes = [rows] * draw(st.integers(0, 5)) + [draw(st.integers(1, rows))]
    return draw(st.lists(st.integers(1, 300), min_size=sum(sizes), max_size=sum(sizes))), sizes


def areas(lengths, groups):
    return [len(group) * max(lengths[sample] for sample in group) for group in groups]


def tokens(lengths, groups):
    return [sum(lengths[sample] for sample in group) for group in groups]


@pytest.mark.parametrize(
    ("split", "cost"),
    [(partition.balance, tokens), (partition.regroup, areas), (partition.regroup_keeping_sizes, areas)],
)
@given(step=steps())
def test_every_sample_is_kept_and_nothing_outgrows_the_host(split, cost, step):
    lengths, sizes = step
    groups = split(lengths, sizes)
    assert len(groups) == len(sizes)
    assert all(groups)
    assert sorted(sample for group in groups for sample in group) == list(range(len(lengths)))
    host = cost(lengths, partition.as_drawn(sizes))
    assert max(cost(lengths, groups)) <= max(host)
    assert sum(cost(lengths, groups)) <= sum(host)


@given(steps())
def test_a_pair_keeps_the_size_of_its_micro_batch(step):
    lengths, sizes = step

    def weights(groups):
        return {sample: len(group) for group in groups for sample in group}

    assert weights(partition.regroup_keeping_sizes(lengths, sizes)) == weights(partition.as_drawn(sizes))


def test_tokens_are_balanced():
    lengths = [100, 90, 80, 70, 10, 10, 10, 10]
    assert tokens(lengths, partition.balance(lengths, [4, 4])) == [190, 190]


def test_regrouping_gives_an_outlier_its_own_micro_batch():
    assert partition.regroup([8, 8, 512, 8, 8, 8], [3, 3]) == [[2], [0, 1, 3, 4, 5]]


@pytest.mark.parametrize("at_once", [1, 16_384])
@given(step=steps())
def test_regrouping_finds_the_fewest_positions(at_once, step):
    lengths, sizes = step
    ordered, cap = sorted(lengths, reverse=True), max(areas(lengths, partition.as_drawn(sizes)))

    @cache
    def fewest(start, groups):
        if not groups or start == len(ordered):
            return 0 if (start, groups) == (len(ordered), 0) else inf
        most = min(4 * max(sizes), cap // ordered[start], len(ordered) - start)
        return min(rows * ordered[start] + fewest(start + rows, groups - 1) for rows in range(1, most + 1))

    with mock.patch.object(partition, "_CUTS_AT_ONCE", at_once):
        assert sum(areas(lengths, partition.regroup(lengths, sizes))) == fewest(0, len(sizes))


@pytest.mark.parametrize("sizes", [[256] * 64, [2048] * 4], ids=["64x256", "4x2048"])
def test_regrouping_a_large_step_takes_little_memory(sizes):
    lengths = np.random.default_rng(0).integers(1, 4096, sum(sizes)).tolist()
    tracemalloc.start()
    try:
        groups = partition.regroup(lengths, sizes)
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
    assert sum(areas(lengths, groups)) < (1 + 1.1 / len(sizes)) * sum(lengths)


def test_ranks_get_equal_counts_and_nearly_equal_tokens():
    lengths = np.random.default_rng(0).exponential(200, 32 * 32).astype(int) + 1
    by_rank = np.array(partition.assign_to_ranks(lengths, 32))
    assert sorted(by_rank.ravel()) == list(range(len(lengths)))
    assert lengths[by_rank].sum(1).max() < 1.02 * lengths.sum() / 32 < lengths.reshape(32, 32).sum(1).max() / 1.2


@given(st.lists(st.integers(1, 80), min_size=1, max_size=30), st.integers(1, 4))
def test_buckets_waste_least(widths, count):
    def positions(buckets):
        return sum(min(bucket for bucket in buckets if bucket >= width) for width in widths)

    buckets = choose_buckets(np.array(widths), 85, count, Rounding(8, 8))
    assert len(buckets) <= count
    assert buckets[-1] == 88
    assert all(a % 8 == 0 and a < b for a, b in pairwise(buckets))
    assert positions(buckets) == min(positions((*some, 88)) for some in combinations(range(8, 88, 8), count - 1))


def test_buckets_are_fitted_to_batches_and_not_to_samples():
    lengths = np.array([10] * 50 + [100] * 50)
    assert (batch_widths(lengths, 1, 1) == 10).mean() == 0.5
    assert (batch_widths(lengths, 4, 1) == 10).mean() < 0.1
    assert (batch_widths(lengths, 4, 8) == 10).mean() > 0.4


@given(st.lists(st.integers(1, 300), min_size=1, max_size=60), st.integers(1, 400))
def test_filling_evenly_takes_no_more_passes_than_filling(lengths, capacity):
    groups = partition.fill_evenly(lengths, capacity)
    assert len(groups) <= len(partition.fill(lengths, capacity))
    assert sorted(sample for group in groups for sample in group) == list(range(len(lengths)))
    assert all(len(group) == 1 or sum(lengths[sample] for sample in group) <= capacity for group in groups)
