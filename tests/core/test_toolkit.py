import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smartpad_plugin import (
    create_padding_mask,
    create_position_ids,
    length_sorted_batches,
    pad_sequences,
    padding_ratio,
)

ROWS = st.lists(st.lists(st.integers(0, 3), max_size=12), max_size=6)
SIDES = st.sampled_from(["left", "right"])


@given(ROWS, SIDES, st.sampled_from([None, 12, 13]), st.sampled_from([None, 1, 8]))
def test_the_mask_and_the_positions_find_the_rows_again(rows, side, max_length, multiple):
    options = {"padding_side": side, "max_length": max_length, "pad_to_multiple_of": multiple}
    padded, mask = pad_sequences(rows, 2, **options), create_padding_mask([len(row) for row in rows], **options)
    assert padded.dtype == np.int64
    assert padded.shape[1] % (multiple or 1) == 0
    assert (padded[mask == 0] == 2).all()
    for row, found, real, positions in zip(rows, padded, mask == 1, create_position_ids(mask), strict=True):
        assert found[real].tolist() == row
        assert positions[real].tolist() == list(range(len(row)))
        assert not row or real[-1 if side == "left" else 0]
    assert padding_ratio(mask) == pytest.approx(1 - mask.mean() if mask.size else 0)


@given(st.integers(1, 16), st.integers(1, 4))
def test_aligned_input_gains_no_padding(multiple, blocks):
    assert pad_sequences([[1] * multiple * blocks], pad_to_multiple_of=multiple).shape == (1, multiple * blocks)
    assert padding_ratio([multiple * blocks] * 3, multiple) == 0


def test_a_pad_value_masks_only_the_run_at_the_edge():
    batch = [[9, 9, 5, 9, 6, 9]]
    assert create_padding_mask(batch, 9).tolist() == [[1, 1, 1, 1, 1, 0]]
    assert create_padding_mask(batch, 9, "left").tolist() == [[0, 0, 1, 1, 1, 1]]


def test_empty_input_and_floats():
    assert pad_sequences([]).shape == create_padding_mask([]).shape == create_position_ids([]).shape == (0, 0)
    assert (padding_ratio([]), length_sorted_batches([], 4)) == (0.0, [])
    assert pad_sequences([[0.5], [], [1, 2]], -1.5).tolist() == [[0.5, -1.5], [-1.5, -1.5], [1, 2]]


@given(st.lists(st.integers(0, 99), max_size=300), st.integers(1, 5), st.booleans())
def test_sorted_batches_hold_each_index_once(lengths, size, shuffle):
    batches = length_sorted_batches(lengths, size, shuffle=shuffle, seed=3)
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert {len(batch) for batch in batches[:-1]} <= {size}
    assert all([lengths[i] for i in batch] == sorted((lengths[i] for i in batch), reverse=True) for batch in batches)
    assert batches == length_sorted_batches(lengths, size, shuffle=shuffle, seed=3)
    assert len(length_sorted_batches(lengths, size, drop_last=True)) == len(lengths) // size


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pad_sequences([[1, 2, 3]], max_length=2), "has 3 items.*truncation=True"),
        (lambda: pad_sequences([[1]], truncation=True), "needs a `max_length`"),
        (lambda: pad_sequences([[1]], padding_side="up"), "'left' or 'right'"),
        (lambda: pad_sequences([[1]], pad_to_multiple_of=0), "`pad_to_multiple_of` must be a positive"),
        (lambda: pad_sequences([[1], []], 0.5), "does not fit"),
        (lambda: pad_sequences([np.array([1], np.uint8)], -100), "does not fit"),
        (lambda: pad_sequences([1, 2]), r"sequences\[0\]` must be a 1-D"),
        (lambda: pad_sequences(["text"]), "of numbers"),
        (lambda: create_padding_mask([2, -1]), "cannot be negative"),
        (lambda: create_padding_mask([2.5]), "must hold integers"),
        (lambda: create_padding_mask([[1, 0]]), "with its `pad_value`"),
        (lambda: create_position_ids([[1, 1], [1]]), "differ in length"),
        (lambda: padding_ratio([[5, 7, 0]]), "only 0 and 1"),
        (lambda: length_sorted_batches([1], 0), "`batch_size`"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("value", [float("nan"), np.float32("nan"), -np.inf, np.float64(0.1)], ids=repr)
def test_any_float_that_pads_is_masked(value, dtype, side):
    rows = [np.array(row, dtype) for row in ([1, value, 2], [3], [])]
    mask = create_padding_mask(pad_sequences(rows, value, side), value, side)
    assert mask.tolist() == create_padding_mask([3, 1, 0], padding_side=side).tolist()
