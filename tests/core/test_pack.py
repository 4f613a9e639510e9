import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smartpad_plugin import pack
from smartpad_plugin.data.packing.pieces import lay_out

CASES = st.sampled_from([1, 7, 64, 100_000]).flatmap(
    lambda capacity: st.tuples(st.lists(st.integers(0, capacity), max_size=60), st.just(capacity))
)


def best_fit_decreasing(lengths, capacity):
    loads = []
    for length in sorted(lengths, reverse=True):
        fitting = [index for index, load in enumerate(loads) if load + length <= capacity]
        if fitting:
            loads[max(fitting, key=loads.__getitem__)] += length
        else:
            loads.append(length)
    return sorted(loads)


@given(CASES, st.sampled_from([None, 0, 1]))
def test_each_index_is_packed_once_as_best_fit_decreasing_would(case, seed):
    lengths, capacity = case
    packs = pack(lengths, capacity, seed)
    assert sorted(index for each in packs for index in each) == list(range(len(lengths)))
    loads = sorted(sum(lengths[index] for index in each) for each in packs)
    assert max(loads, default=0) <= capacity
    assert loads == best_fit_decreasing(lengths, capacity)
    assert list(packs) == list(pack(lengths, capacity, seed)) == packs[:]
    assert len(packs) == len(loads)


def test_blocks_do_not_change_the_result(monkeypatch):
    lengths = np.random.default_rng(0).integers(0, 50, 500)
    whole = list(pack(lengths, 64))
    monkeypatch.setattr("smartpad_plugin.data.packing.bfd._BLOCK", 7)
    assert list(pack(lengths, 64)) == whole


def test_seeds_differ():
    lengths = np.random.default_rng(0).integers(1, 20, 200)
    assert list(pack(lengths, 32, seed=0)) != list(pack(lengths, 32, seed=1))


@pytest.mark.parametrize(
    ("lengths", "capacity", "message"),
    [
        ([3, 9], 8, r"lengths\[1\] is 9, above the `capacity` of 8"),
        ([3, -1], 8, "cannot be negative"),
        ([1.5], 8, "must hold integers"),
        ([[1, 2]], 8, "1-D"),
        ([1], 0, "`capacity` must be a positive integer"),
    ],
)
def test_bad_input(lengths, capacity, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pack(lengths, capacity)


@given(st.lists(st.integers(0, 50), max_size=40), st.sampled_from(["bfd", "bfd_split", "wrapped"]), st.integers(1, 9))
def test_every_strategy_keeps_every_token_once_and_ranks_get_equal_counts(lengths, strategy, unit):
    pieces = lay_out(np.array(lengths, dtype=np.int64), 16, strategy).evened(unit)
    packs = [pieces.of(index) for index in range(len(pieces))]
    tokens = [(sample, at) for each in packs for sample, start, stop in each for at in range(start, stop)]
    assert sorted(tokens) == [(sample, at) for sample, length in enumerate(lengths) for at in range(length)]
    assert len(packs) % unit == 0
    for each, size in zip(packs, pieces.tokens, strict=True):
        assert size <= 16 or (strategy == "bfd" and len(each) == 1)
    if strategy != "wrapped":
        assert pieces.cut_tokens == (sum(max(n - 16, 0) for n in lengths) if strategy == "bfd_split" else 0)
