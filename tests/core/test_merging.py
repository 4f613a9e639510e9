"""The passes that a step is cut into, from lengths alone."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smartpad_plugin.planning.rounding import Rounding, round_up
from smartpad_plugin.step import partition
from smartpad_plugin.step.layout import StepLayout

HEADS_32 = Rounding(32, 8)
LAYOUTS = st.builds(StepLayout, st.just(HEADS_32), st.booleans(), st.sampled_from([1, 8, 64]))


@st.composite
def steps(draw, ranks=1):
    """The lengths on each rank, and the sizes of the micro-batches."""
    size, rows = draw(st.integers(1, 4)), draw(st.integers(1, 2))
    sizes = [size] * draw(st.integers(0, 7)) + [draw(st.integers(1, size))]
    count = ranks * sum(sizes) * rows
    lengths = draw(st.lists(st.integers(1, 600), min_size=count, max_size=count))
    return *np.reshape(lengths, (ranks, -1, rows)), sizes


def merged(layout, lengths, sizes, budget, all_reduce_max=list):
    return layout.merged(lengths, sizes, budget, layout.drawn(lengths, sizes), all_reduce_max)


@given(LAYOUTS, steps(), st.integers(1, 5000))
def test_every_sample_runs_once_and_whole_and_only_a_lone_one_passes_the_budget(layout, step, budget):
    lengths, sizes = step
    rows, shapes = lengths.shape[1], merged(layout, lengths, sizes, budget)
    assert sorted(sample for shape in shapes for sample in shape.samples) == list(range(len(lengths)))
    for shape in shapes:
        assert shape.positions(rows) % 8 == 0
        assert shape.positions(rows) >= lengths[shape.samples].sum()
        assert shape.size(rows) <= budget or len(shape.samples) == 1
        if rows == 2:  # Pairs share a pass only if they weigh alike.
            assert len(set(np.repeat(sizes, sizes)[shape.samples])) == 1


@given(LAYOUTS, steps())
def test_at_the_hosts_largest_size_there_are_no_more_passes_than_micro_batches(layout, step):
    lengths, sizes = step
    assert len(merged(layout, lengths, sizes, layout.drawn(lengths, sizes).largest)) <= len(sizes)


@given(st.lists(st.integers(1, 600), min_size=1, max_size=16), st.integers(0, 4000), st.sampled_from([8, 64]))
def test_at_micro_batch_1_head_alignment_adds_no_padding_beyond_the_hosts(drawn, room, host_multiple):
    host = [round_up(length, host_multiple) for length in drawn]
    layout, lengths = StepLayout(HEADS_32, True, host_multiple), np.array(drawn)[:, None]
    shapes = merged(layout, lengths, [1] * len(drawn), max(host) + room)
    assert sum(shape.positions(1) for shape in shapes) <= sum(host)


def test_head_alignment_holds_where_the_host_pads_more():
    shapes = merged(StepLayout(HEADS_32, True, 8), np.array([[100], [9], [70], [20]]), [2, 2], 4096)
    assert [shape.flat_length for shape in shapes] == [224]


@given(LAYOUTS, steps(ranks=2), st.integers(1, 5000))
def test_ranks_get_equally_many_passes_and_pairs_the_same_sizes(layout, step, budget):
    *ranks, sizes = step
    drawn, asked = max((layout.drawn(lengths, sizes) for lengths in ranks), key=lambda each: each.largest), []
    for lengths in ranks:
        layout.merged(lengths, sizes, budget, drawn, lambda values: asked.append(values) or values)
    plans = [layout.merged(lengths, sizes, budget, drawn, lambda _: np.max(asked, 0).tolist()) for lengths in ranks]
    first, second = ([len(shape.samples) for shape in shapes] for shapes in plans)
    assert len(first) == len(second)
    assert first == second or ranks[0].shape[1] == 1


def test_padded_rows_merge_only_while_that_saves_more_than_it_pads():
    assert partition.cut_into_rows([4000, 1000, 200, 160, 120], 16_384, np.full(5, 256), np.full(5, 5)) == [1, 1, 3]


@pytest.mark.parametrize(("capacity", "cost"), [(np.inf, 20_000), (40_000, 256)], ids=["buckets", "passes"])
def test_many_samples_are_cut_at_few_places_and_nearly_as_well(monkeypatch, capacity, cost):
    widths = -np.sort(-np.random.default_rng(0).lognormal(3, 0.8, 3000).astype(int) - 1)
    given = widths, capacity, np.full(3000, cost), np.full(3000, 3000)

    def total():
        sizes = np.array(partition.cut_into_rows(*given))
        padded = sizes * widths[sizes.cumsum() - sizes]
        assert sizes.sum() == 3000
        assert padded.max() <= capacity
        return padded.sum() + cost * len(sizes)

    assert len(partition._places_to_cut(widths, capacity, given[3])) < 400
    found = total()
    monkeypatch.setattr(partition, "_PLACES_IN_A_PASS", 3000)
    assert total() <= found <= 1.01 * total()
