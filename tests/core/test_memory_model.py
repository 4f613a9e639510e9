"""The bound on a pass's memory, against made-up devices whose memory is the largest of several linear sums."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smartpad_plugin.step.memory import MOST_READINGS, MemoryModel, Reading

COUNTS = st.lists(st.integers(1, 10_000), min_size=3, max_size=3)


def reading(counts, peak, first=False, **more):
    return Reading(dict(zip("abc", counts, strict=False)), counts[0], first, 0, np.array([peak, 2.0 * peak]), **more)


@given(
    st.lists(st.lists(st.integers(0, 1000), min_size=4, max_size=4), min_size=1, max_size=3),
    st.lists(COUNTS, min_size=1),
    COUNTS,
)
def test_it_is_never_below_the_real_peak(phases, measured, asked):
    def peak(counts):
        return float((np.array(phases) @ [1, *counts]).max())

    model = MemoryModel([reading(each, peak(each)) for each in measured])
    assert model.predict(reading(asked, 0).load, first=False)[0] >= peak(asked)
    assert model.predict(model.readings[0].load, first=False)[0] <= 1.05 * peak(measured[0])


def test_memory_that_grows_with_the_labels_is_foreseen():
    """Under DFT every label has logits. The measured pass had few, and the next has as many positions."""
    model = MemoryModel([reading([4000, 100], 4000 + 100 * 500)])
    assert model.predict({"a": 4000, "b": 3900}, first=False)[0] >= 4000 + 3900 * 500


def test_what_no_measured_pass_had_cannot_be_foreseen():
    assert MemoryModel([reading([10], 5)]).predict({"a": 5, "pixel_values": 1}, first=False) is None


def test_a_steps_first_pass_also_makes_the_gradients():
    model = MemoryModel([reading([10], 100)], gradient_bytes=1000)
    assert [model.predict({"a": 10}, first)[0] for first in (False, True)] == pytest.approx([104, 1144])


def test_a_pass_is_measured_again_unless_a_typical_one_was_like_it():
    model = MemoryModel([reading([100, 50], 7, typical=False)])
    assert not model.has_seen({"a": 100, "b": 50}, False, 0)
    model.add(reading([100, 50], 7))
    asked = [({"a": 105, "b": 52}, False, 0), ({"a": 105, "b": 30}, False, 0), ({"a": 100, "b": 50}, True, 0)]
    assert [model.has_seen(*each) for each in [*asked, ({"a": 100, "b": 50}, False, 1)]] == [True, False, False, False]
    for _ in range(100):
        model.add(reading([1], 1))
    assert len(model.readings) == MOST_READINGS
