"""The planner's choices for Llama-3.1-8B with LoRA, from its estimates alone."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smartpad_plugin.config.dimensions import Dimensions
from smartpad_plugin.step.costs import Costs, rates_of
from smartpad_plugin.step.ladder import Saves, ladder_of
from smartpad_plugin.step.memory import Load
from smartpad_plugin.step.planner import Cut, Planner

LLAMA = Dimensions(32, 4096, 128_256, 4096, 1024, 14_336, experts=1, used_experts=1, head=128)
LADDER = ladder_of(32, 0, keeps=True, recomputes=True, tiles=True, offloads=True)


def planner(gigabytes, granted, capability=(9, 0)):
    costs, room = Costs(LLAMA, rates_of("cuda", capability, 2), 2, 2, lora="stock"), gigabytes * 1e9
    return Planner(costs, LADDER, room, room, granted, trusts_estimates=True)


def load(length, samples=1, shared=0):
    positions = shared + samples * (length - shared)
    attended = (samples * (length**2 - shared**2) + shared**2) / 2
    return Load({}, positions, attended, positions // 10, chunked=True, samples=samples, size=positions)


def step(length, samples, shared=0):
    def cut(budget):
        passes = -(-samples // max((budget - shared) // (length - shared), 1))
        return [load(length, len(part), shared) for part in np.array_split(range(samples), passes)]

    return cut


def as_cut(cut, whole=10**6):
    return Cut(cut, lambda found: found, whole)


def passes_of(chosen, cut):
    return cut(chosen.budget(as_cut(cut)))


def test_it_recomputes_where_a_larger_pass_then_shares_more():
    chosen = planner(60, granted=8000)
    (only,) = passes_of(chosen, step(8000, 8, shared=6000))
    assert LADDER.saves(chosen.choose(only).rung).kept < 16
    assert len(passes_of(chosen, step(8000, 8))) == 8, "without a common start it keeps layers instead"


def test_short_samples_merge_until_a_launch_no_longer_counts():
    fast, slow = (passes_of(planner(60, 100, capability), step(100, 256))[0] for capability in ((9, 0), (7, 5)))
    assert 1000 < fast.positions < 8000
    assert LADDER.saves(planner(60, 100).choose(fast).rung).kept == 32
    assert slow.positions < fast.positions


def test_a_micro_batch_is_split_so_that_fewer_layers_are_recomputed():
    assert passes_of(planner(15, granted=16_000), step(500, 32))[0].positions <= 2000


def test_a_longer_sample_goes_down_the_ladder_only_as_far_as_needed():
    chosen = planner(7, granted=1)
    saves = [LADDER.saves(chosen.choose(load(length)).rung) for length in (500, 2000, 12_000, 20_000, 10**6)]
    assert saves[0] == Saves(kept=32)
    assert 0 < saves[1].kept < 32
    assert (saves[2].kept, saves[2].tiled > 0, saves[2].offloaded) == (0, True, 0)
    assert 0 < saves[3].offloaded < 32
    assert saves[4] == Saves(0, 32, 32)
    assert not chosen.choose(load(10**6)).fits


def test_an_estimate_alone_never_takes_more_than_the_host():
    chosen = replace(planner(60, granted=1000), trusts_estimates=False)
    (first, *_) = passes_of(chosen, step(100, 100))
    assert first.positions <= 1000
    assert chosen.choose(first).rung == LADDER.host


def test_a_budget_that_is_set_gives_way_only_to_fit():
    cut = step(500, 64)
    assert planner(60, 32_000).budget(as_cut(cut), fixed=32_000) == 32_000
    assert 500 < planner(3, 32_000).budget(as_cut(cut), fixed=32_000) < 16_000


@given(st.floats(1, 70), st.integers(20, 9000), st.integers(1, 64), st.floats(0, 0.95), st.integers(1, 8))
def test_its_passes_fit_unless_they_cannot_be_split(gigabytes, length, samples, share, micro_batch):
    chosen, cut = planner(gigabytes, micro_batch * length), step(length, samples, int(share * length))
    for found in passes_of(chosen, cut):
        choice = chosen.choose(found)
        assert choice.fits or found.samples == 1
        assert choice.peak <= gigabytes * 1e9 or choice.rung == LADDER.lowest
        assert found.samples == 1 or not LADDER.saves(choice.rung).offloaded


@pytest.mark.parametrize("samples", [32, 1000, 32_000])
def test_it_tries_few_budgets(samples):
    cut, tried = step(20, samples), []
    planner(7, granted=160).budget(as_cut(lambda budget: tried.append(budget) or cut(budget), 20 * samples))
    assert len(tried) <= 3 * np.log2(samples) / 2


def test_a_pass_that_the_search_has_not_judged_fits_too():
    def cut(budget):
        """The first pass holds far more than the others, which are all that the search looks at."""
        return [load(budget // 2, 2), *[load(100, 2)] * 50]

    chosen = planner(3, granted=200)
    assert chosen.choose(passes_of(chosen, cut)[0]).fits
    assert not chosen.choose(cut(10**6)[0]).fits
