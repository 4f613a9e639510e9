import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from smartpad_plugin.config.settings import Settings
from smartpad_plugin.planning.strategy import Strategy
from smartpad_plugin.step.sizes import MOST_SIZES, choose_sizes, into_sizes, with_sizes

LENGTHS = st.lists(st.integers(1, 60) | st.integers(1, 900), min_size=1, max_size=30)


@given(LENGTHS, st.integers(0, 3))
def test_every_sample_is_in_one_pass_of_a_given_size(lengths, more):
    sizes = [512, 384, 128, 904]
    count = min(len(into_sizes(lengths, sizes, 512, 8)) + more, len(lengths))
    passes = into_sizes(lengths, sizes, 512, 8, count)
    assert len(passes) == count
    assert sorted(sample for _, group in passes for sample in group) == list(range(len(lengths)))
    for size, group in passes:
        assert size in sizes
        assert 0 < sum(lengths[sample] for sample in group) <= size
        assert size <= 512 or max(lengths[sample] for sample in group) > 512


def test_sizes_hold_the_longest_sample_and_waste_little():
    lengths = np.random.default_rng(1).gamma(2, 100, 5000).astype(int) + 20
    for step in ((1, 8), (4, 4), (8, 2)):
        sizes = choose_sizes(lengths, *step, 16, None)
        assert len(sizes) == MOST_SIZES
        assert max(sizes) >= lengths.max()
        assert {size % 16 for size in sizes} == {0}
        steps = lengths[:4800].reshape(-1, step[0] * step[1]).tolist()
        positions = sum(size for each in steps for size, _ in into_sizes(each, sizes, sizes[0], 16))
        assert 1 - lengths[:4800].sum() / positions < 0.08


def test_auto_takes_the_sizes_only_where_they_cost_little_more_than_the_hosts_rows():
    lengths = np.random.default_rng(1).lognormal(7.5, 0.7, 5000).clip(50, 8192).astype(int)

    def layout(lengths, *step, **settings):
        strategy, sizes = with_sizes(Strategy(Settings(**settings), compiled=True), lengths, *step, 16)
        assert bool(sizes) == strategy.checked().fixes_sizes
        return strategy.layout

    assert {layout(lengths, *step) for step in ((1, 1), (1, 2))} == {"host"}
    assert {layout(lengths, *step) for step in ((1, 16), (2, 2), (4, 1))} == {"flatten"}
    assert layout(np.full(100, 512), 1, 2) == "flatten"
    assert layout(lengths, 1, 2, batching="flatten") == layout(lengths, 1, 2, tokens_per_pass=8192) == "flatten"
