"""Planning steps whose micro-batches are packs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.packs import busiest_ranks
from smartpad_plugin.planning.rounding import Rounding
from smartpad_plugin.samples.trie import build_trie
from smartpad_plugin.step.layout import StepLayout
from smartpad_plugin.step.plan import Limits, Pool, plan_step

LAYOUT = StepLayout(Rounding(32, 8), True, shares=True)
PACK = st.lists(st.integers(1, 60), min_size=1, max_size=6)


@pytest.mark.parametrize("packs", [2, 4])
def test_the_busiest_rank_is_near_the_mean(packs):
    drawn, planned = busiest_ranks(packs, steps=30)
    assert planned.max() < 1.05 < drawn.max()


@given(st.integers(1, 3), st.integers(1, 3), st.booleans(), st.sampled_from([None, 1, 50, 360, 2000]), st.data())
def test_every_sample_runs_once_and_ranks_have_equally_many_passes(ranks, batches, shares, budget, data):
    packs = [data.draw(PACK) for _ in range(ranks * batches)]
    lengths = np.concatenate(packs)[:, None]
    trie = build_trie([np.arange(length) + index % 2 for index, (length,) in enumerate(lengths)]) if shares else None
    pool = Pool(lengths, list(map(len, packs)), trie, ranks=ranks, padded_sizes=[360] * len(packs))
    plans = plan_step([pool], LAYOUT, budget and Limits(budget, 360))
    run = [plan.samples[sample] for plan in plans for each in plan.passes for sample in each.samples]
    assert sorted(run) == list(range(len(lengths)))
    assert len({len(plan.passes) for plan in plans}) == 1
    passes = [each for plan in plans for each in plan.passes]
    assert all(each.size(1) <= (budget or 360) or len(each.samples) <= 1 for each in passes)
    assert all(each.flat_length % 8 == 0 for each in passes)


def test_packs_that_are_fuller_than_best_fit_makes_them_take_no_further_pass():
    lengths = 8 * np.array([3, 2, 2, 3, 2, 2])[:, None]
    (plan,) = plan_step([Pool(lengths, [3, 3], padded_sizes=[56, 56])], LAYOUT, Limits(56, 56))
    assert [each.flat_length for each in plan.passes] == [56, 56]
