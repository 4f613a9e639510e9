from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.conversations import agent_traces, reasoning
from smartpad_plugin.data.prefix_groups import PrefixGroups
from smartpad_plugin.samples.trie import build_trie


def rows_of(conversations):
    """A token for every three characters."""
    texts = ("".join(message["content"] for message in row["messages"]).encode() for row in conversations)
    return [np.frombuffer(text[: len(text) // 3 * 3], np.uint8).reshape(-1, 3) @ [1, 128, 128**2] for text in texts]


def shared(rows, order, step):
    return sum(
        build_trie([rows[at] for at in order[start : start + step]]).saved for start in range(0, len(rows), step)
    )


@given(st.lists(st.lists(st.integers(0, 2), max_size=4), max_size=40), st.integers(1, 9), st.integers(0, 3))
def test_every_sample_comes_once_in_an_order_that_the_seed_fixes(stretches, step, seed):
    rows = [np.repeat(row, 40).tolist() for row in stretches]
    order = PrefixGroups.of(rows).order(step, seed).tolist()
    assert sorted(order) == list(range(len(rows)))
    assert order == PrefixGroups.of(rows).order(step, seed).tolist()


@pytest.mark.parametrize("step", [8, 32])
def test_a_conversations_turns_stay_in_one_step(step):
    rows = rows_of(reasoning(2000))
    everyone, start = np.arange(len(rows)), len(rows_of([{"messages": reasoning(1)[0]["messages"][:1]}])[0])
    repeated = shared(rows, everyone, len(rows))
    assert shared(rows, PrefixGroups.of(rows).order(step, 0), step) > 0.9 * repeated
    assert shared(rows, np.random.default_rng(0).permutation(everyone), step) < 0.1 * repeated + start * len(rows)


def test_the_start_of_the_whole_set_makes_no_group_and_steps_are_shuffled():
    groups = PrefixGroups.of(rows_of(agent_traces(400)))
    first, second = (groups.order(8, seed).reshape(-1, 8) // 4 for seed in (0, 1))
    assert all(sorted(Counter(step).values()) == [4, 4] for step in first.tolist())
    assert len({*map(frozenset, first.tolist())} & {*map(frozenset, second.tolist())}) < 5
    assert abs(np.corrcoef(first[:, 0], np.arange(len(first)))[0, 1]) < 0.4


def test_a_group_that_is_larger_than_a_step_is_cut_between_its_branches():
    """Two system prompts, each with 30 tasks of 3 attempts."""
    rows = [[at // 90] * 200 + [10 + at // 3] * 60 + [at] * 20 for at in range(180)]
    steps = PrefixGroups.of(rows).order(6, 0).reshape(-1, 6) // 3
    assert all(sorted(Counter(step).values()) == [3, 3] for step in steps.tolist())


def test_samples_with_nothing_in_common_are_plainly_shuffled():
    rows = np.random.default_rng(0).integers(1000, size=(4000, 64))
    groups = PrefixGroups.of(rows)
    neighbours = [{*map(frozenset, groups.order(2, seed).reshape(-1, 2).tolist())} for seed in (0, 1)]
    assert len(neighbours[0] & neighbours[1]) < 10
