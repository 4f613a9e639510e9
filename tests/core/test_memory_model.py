"""The bound on a pass's memory, against made-up devices whose memory is the largest of several linear sums."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smartpad_plugin.step.memory import MOST_READINGS, LayerCall, Load, MemoryModel, Reading, peaks_by_rung

COUNTS = st.lists(st.integers(1, 10_000), min_size=3, max_size=3)


def load(*counts):
    return Load(dict(zip("abc", counts, strict=False)), counts[0])


def reading(counts, peak, **more):
    peaks = np.array([peak, 2.0 * peak])
    return Reading(load(*counts), False, 0, peaks, peaks, **more)


def model_of(*readings, **options):
    model = MemoryModel(**options)
    for known in readings:
        model.add(known)
    return model


@given(
    st.lists(st.lists(st.integers(0, 1000), min_size=4, max_size=4), min_size=1, max_size=3),
    st.lists(COUNTS, min_size=1, max_size=MOST_READINGS),
    COUNTS,
)
def test_it_is_never_below_the_real_peak(phases, measured, asked):
    def peak(counts):
        return float((np.array(phases) @ [1, *counts]).max())

    model = model_of(*(reading(counts, peak(counts)) for counts in measured))
    assert model.predict(load(*asked), first=False)[0] >= peak(asked)
    assert model.predict(load(*measured[0]), first=False)[0] <= 1.05 * peak(measured[0])


def test_memory_that_grows_with_the_labels_is_foreseen():
    """Under DFT every label has logits. The measured pass had few, and the next has as many positions."""
    model = model_of(reading([4000, 100], 4000 + 100 * 500))
    assert model.predict(load(4000, 3900), first=False)[0] >= 4000 + 3900 * 500


def test_what_no_measured_pass_had_cannot_be_foreseen():
    assert model_of(reading([10], 5)).predict(Load({"a": 5, "pixel_values": 1}, 5), first=False) is None


def test_a_steps_first_pass_also_makes_the_gradients():
    model = model_of(reading([10], 100), gradient_bytes=1000)
    assert [model.predict(load(10), first)[0] for first in (False, True)] == pytest.approx([104, 1144])


def test_a_pass_is_measured_again_unless_a_typical_one_was_like_it():
    model = model_of(reading([100, 50], 7, typical=False))
    assert not model.has_seen(load(100, 50), False, 0)
    model.add(reading([100, 50], 7))
    assert model.has_seen(load(105, 52), False, 0)
    assert not model.has_seen(load(105, 30), False, 0)
    assert not model.has_seen(load(100, 50), True, 0)
    assert not model.has_seen(load(100, 50), False, 1)
    for _ in range(100):
        model.add(reading([1], 1))
    assert len(model.readings) == MOST_READINGS


def test_one_measured_pass_gives_the_peak_of_every_rung():
    """Two checkpointed layers with inputs of 10, which hold 100 when they run again. The loss takes 70."""
    calls = [LayerCall(layer, False, False, 10, kept_bytes=100) for layer in (0, 1)]
    (calls[0].forward, calls[0].backward), (calls[1].forward, calls[1].backward) = (1, 6), (3, 5)
    peaks, _ = peaks_by_rung([0, 40, 10, 50, 90, 120, 110], calls, layers=2)
    assert peaks.tolist() == [110, 110, 120, 120, 120, 190, 290]
