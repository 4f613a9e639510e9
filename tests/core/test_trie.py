"""The trie over a step's rows, and the passes and ranks that are planned from it."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from smartpad_plugin.planning.rounding import Rounding
from smartpad_plugin.samples.trie import SHORTEST_START, build_trie
from smartpad_plugin.step import prefixes
from smartpad_plugin.step.layout import StepLayout

# Few ids make equal rows, and rows that begin others. 256 sorts before 1 as bytes.
ROW = st.lists(st.sampled_from([1, 2, 256]), min_size=1, max_size=7)


def trie_of(rows):
    return build_trie([np.array(row) for row in rows])


def nodes(rows):
    return {tuple(row[: end + 1]) for row in rows for end in range(len(row))}


def family(first, count, start=100, rest=20):
    return [[first] * start + [1000 + index] * rest for index in range(count)]


def lengths_of(rows, per_sample=1):
    return np.array([len(row) for row in rows]).reshape(-1, per_sample)


@given(st.lists(ROW, min_size=1, max_size=12), st.data())
def test_any_part_of_a_trie_holds_each_of_its_nodes_once(rows, data):
    chosen = data.draw(st.lists(st.sampled_from(range(len(rows))), min_size=1, unique=True))
    own = [rows[index] for index in chosen]
    at = {}
    for row, places in zip(own, trie_of(rows).of(np.array(chosen)).places(lengths_of(own)[:, 0]), strict=True):
        for end, place in enumerate(places.tolist()):
            assert at.setdefault(place, row[: end + 1]) == row[: end + 1]
    assert sorted(at) == list(range(len(nodes(own))))


def test_tokens_that_differ_in_another_input_of_the_layers_are_not_shared():
    ids = np.arange(6)
    assert build_trie([np.stack([ids, ids // 4], axis=1), np.stack([ids, ids * 0], axis=1)]).saved == 4


def test_auto_leaves_short_starts_and_small_gains_alone():
    def saved(rows, insist=False):
        trie = trie_of(rows).worthwhile(int(lengths_of(rows).sum()), insist)
        return trie and trie.saved

    short, long = family(1, 4, SHORTEST_START - 1, 1), family(2, 4, SHORTEST_START, 1)
    assert saved(short) is None
    assert saved(short + long) == 3 * SHORTEST_START
    assert saved(family(1, 2, 100, 2000)) is None
    assert saved(short, insist=True) == 3 * (SHORTEST_START - 1)


@given(st.data(), st.sampled_from([1, 2]), st.integers(1, 40), st.booleans(), st.integers(0, 3))
def test_passes_hold_each_sample_once_and_keep_the_budget(data, per_sample, budget, full_logits, more):
    sizes = data.draw(st.lists(st.integers(1, 3), min_size=1, max_size=4))
    rows = data.draw(st.lists(ROW, min_size=per_sample * sum(sizes), max_size=per_sample * sum(sizes)))
    lengths = lengths_of(rows, per_sample)
    ends = None if per_sample == 1 or full_logits else lengths.clip(max=3)
    layout = StepLayout(Rounding(4, 2), True, trie=trie_of(rows), ends=ends, full_logits=full_logits)
    drawn = layout.drawn(lengths, sizes)

    def all_reduce_max(values):  # Another rank may need more passes.
        return [min(values[0] + more, sum(sizes))] if per_sample == 1 else values

    for shape in (shapes := layout.merged(lengths, sizes, budget, drawn, all_reduce_max)):
        own = [rows[row] for row in prefixes.rows_of(shape.samples, per_sample)]
        assert sum(map(len, own)) - shape.shared == len(nodes(own))
        assert len(shape.samples) == 1 or shape.size(per_sample) <= budget
    assert sorted(sample for shape in shapes for sample in shape.samples) == list(range(sum(sizes)))


def test_samples_with_a_common_start_share_a_pass():
    rows = [row for both in zip(family(1, 4), family(2, 4), strict=True) for row in both]
    lengths, layout = lengths_of(rows), StepLayout(Rounding(), True, trie=trie_of(rows), full_logits=False)
    merged = layout.merged(lengths, [2] * 4, 260, layout.drawn(lengths, [2] * 4), list)
    for shapes in (merged, layout.as_many_as_drawn(lengths, [4, 4])):
        assert sorted(sorted(shape.samples) for shape in shapes) == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert [(shape.flat_length, shape.size(1)) for shape in merged] == [(180, 180 + 300 // 4)] * 2


def test_full_logits_count_against_the_budget_although_their_tokens_are_shared():
    rows = family(1, 8)
    lengths, layout = lengths_of(rows), StepLayout(Rounding(), True, trie=trie_of(rows))
    shapes = layout.merged(lengths, [4, 4], 480, layout.drawn(lengths, [4, 4]), list)
    assert [shape.size(1) for shape in shapes] == [480, 480]


def test_a_family_goes_to_one_rank():
    rows = [row for three in zip(family(1, 4), family(2, 4), family(3, 4), strict=True) for row in three]
    by_rank = prefixes.assign_to_ranks(lengths_of(rows), trie_of(rows), 3)
    assert sorted(sorted(rank_samples) for rank_samples in by_rank) == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]


def test_where_all_begin_alike_the_rest_is_evened_out():
    rows = [[1] * 100 + [2 + index] * rest for index, rest in enumerate([90, 80, 20, 10])]
    lengths = lengths_of(rows)
    assert [
        int(lengths[rank_samples].sum()) for rank_samples in prefixes.assign_to_ranks(lengths, trie_of(rows), 2)
    ] == [300, 300]
