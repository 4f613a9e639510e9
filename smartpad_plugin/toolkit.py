"""Padding as plain functions. They take lists, arrays or tensors; tensors give tensors, and the others arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Ints, is_tensor, like, positive, to_array, to_lengths
from .planning.rounding import round_up

_WINDOW = 50


def pad_sequences(
    sequences: Any,
    pad_value: float = 0,
    padding_side: str = "right",
    max_length: int | None = None,
    pad_to_multiple_of: int | None = None,
    *,
    truncation: bool = False,
) -> Any:
    """Pad to the longest sequence, or to `max_length`, rounded up to the multiple. The number type is kept.

    A sequence longer than `max_length` is an error, unless `truncation` allows its end to be cut.

    >>> pad_sequences([[7, 8, 9], [5]], pad_value=-1, pad_to_multiple_of=4).tolist()
    [[7, 8, 9, -1], [5, -1, -1, -1]]
    >>> pad_sequences([[7, 8, 9], [5]], padding_side="left", max_length=2, truncation=True).tolist()
    [[7, 8], [0, 5]]
    """
    given = list(sequences)
    rows = [to_array(f"sequences[{index}]", row, 1) for index, row in enumerate(given)]
    if truncation:
        if max_length is None:
            raise ValueError("smartpad: `truncation` needs a `max_length`.")
        rows = [row[: positive("max_length", max_length)] for row in rows]
    lengths = np.array([len(row) for row in rows], dtype=np.int64)
    real = _real(lengths, padding_side, max_length, pad_to_multiple_of, "Raise it, or pass truncation=True.")
    values = np.concatenate([row for row in rows if len(row)] or [np.array([pad_value])[:0]])
    if values.dtype.kind != "f" and not _fits(pad_value, values.dtype):
        raise ValueError(f"smartpad: `pad_value` {pad_value!r} does not fit sequences of {values.dtype}.")
    padded = np.full(real.shape, pad_value, dtype=values.dtype)
    padded[real] = values
    first = given[0] if given else sequences
    result = like(first, padded)
    return result.to(first.dtype) if is_tensor(first) and first.is_floating_point() and len(first) else result


def create_padding_mask(
    lengths: Any,
    pad_value: float | None = None,
    padding_side: str = "right",
    max_length: int | None = None,
    pad_to_multiple_of: int | None = None,
) -> Any:
    """Return 1 at real tokens and 0 at padding, in the shape that `pad_sequences` gives for the same options.

    >>> create_padding_mask([3, 1], pad_to_multiple_of=4).tolist()
    [[1, 1, 1, 0], [1, 0, 0, 0]]

    With a `pad_value`, pass the padded batch in place of the lengths. Only the run of that value at the padded edge
    is masked. A real token that touches the run cannot be told from it, so lengths are the safe form.

    >>> create_padding_mask([[5, 0, 6, 0]], pad_value=0).tolist()
    [[1, 1, 1, 0]]
    """
    if pad_value is None:
        if to_array("lengths", lengths, 1, 2).ndim == 2:
            raise TypeError("smartpad: pass one length for each sample, or a padded batch with its `pad_value`.")
        real = _real(to_lengths(lengths), padding_side, max_length, pad_to_multiple_of, "Raise it.")
    elif max_length is not None or pad_to_multiple_of is not None:
        raise ValueError("smartpad: a padded batch has its width. Leave out `max_length` and `pad_to_multiple_of`.")
    else:
        batch = _rows("the padded batch", lengths)
        inward = slice(None, None, 1 if _is_left(padding_side) else -1)
        real = np.logical_or.accumulate(~_holds(batch, pad_value, lengths)[:, inward], axis=1)[:, inward]
    return like(lengths, real.astype(np.int64))


def create_position_ids(attention_mask: Any) -> Any:
    """Number the real tokens from 0. Padding is numbered by itself, so that kernels read it as one sequence.

    >>> create_position_ids([[0, 0, 1, 1, 1], [1, 1, 0, 0, 0]]).tolist()
    [[0, 1, 0, 1, 2], [0, 1, 0, 1, 2]]
    """
    real = _mask(attention_mask)
    return like(attention_mask, np.where(real, real.cumsum(axis=1), (~real).cumsum(axis=1)) - 1)


def padding_ratio(batch: Any, pad_to_multiple_of: int | None = None) -> float:
    """The share of positions that are padding, for an attention mask or for the lengths of one batch.

    >>> padding_ratio([[1, 1, 1, 1], [1, 0, 0, 0]]), padding_ratio([4, 1], pad_to_multiple_of=8)
    (0.375, 0.6875)
    """
    if to_array("batch", batch, 1, 2).ndim == 1:
        lengths = to_lengths(batch)
        width = int(lengths.max(initial=0))
    else:
        real = _mask(batch)
        lengths, width = real.sum(axis=1), real.shape[1]
    positions = len(lengths) * _rounded(width, pad_to_multiple_of)
    return 1 - int(lengths.sum()) / positions if positions else 0.0


def length_sorted_batches(
    lengths: Any, batch_size: int, *, shuffle: bool = False, seed: int = 0, drop_last: bool = False
) -> list[list[int]]:
    """Batches of indices with similar lengths, longest first. Only the last can be short.

    `shuffle` sorts within random windows of 50 batches and shuffles the batches, so each `seed` gives other ones.

    >>> length_sorted_batches([5, 9, 2, 8, 4], batch_size=2)
    [[1, 3], [0, 4], [2]]
    """
    order, size = length_sorted_order(to_lengths(lengths), batch_size, seed if shuffle else None), batch_size
    end = len(order) // size * size if drop_last else len(order)
    return [order[start : start + size].tolist() for start in range(0, end, size)]


def length_sorted_order(lengths: Ints, batch_size: int, seed: int | None) -> Ints:
    size = positive("batch_size", batch_size)
    if seed is None:
        return np.argsort(-lengths, kind="stable")
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(lengths))
    order = order[np.lexsort((-lengths[order], np.arange(len(order)) // (_WINDOW * size)))]
    full = order[: len(order) // size * size].reshape(-1, size)
    full[:] = full[rng.permutation(len(full))]
    return order


def _real(lengths: Ints, side: str, max_length: int | None, multiple: int | None, remedy: str) -> NDArray[np.bool_]:
    longest = int(lengths.max(initial=0))
    if max_length is not None and longest > positive("max_length", max_length):
        raise ValueError(
            f"smartpad: sequence {lengths.argmax()} has {longest} items, but `max_length` is {max_length}. {remedy}"
        )
    columns = np.arange(_rounded(max_length or longest, multiple))
    return (columns[::-1] if _is_left(side) else columns) < lengths[:, None]


def _rounded(width: int, multiple: int | None) -> int:
    return width if multiple is None else round_up(width, positive("pad_to_multiple_of", multiple))


def _is_left(side: str) -> bool:
    if side not in ("left", "right"):
        raise ValueError(f"smartpad: `padding_side` must be 'left' or 'right', not {side!r}.")
    return side == "left"


def _fits(value: float, dtype: np.dtype[Any]) -> bool:
    if dtype.kind == "b":
        return value in (0, 1)
    return bool(np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value))


def _holds(batch: NDArray[Any], value: float, given: Any) -> NDArray[np.bool_]:
    """Where `batch` has `value`, as the number type of `given` stores it. NaN counts as equal to itself."""
    if batch.dtype.kind == "f":
        value = given.new_tensor(float(value)).item() if is_tensor(given) else batch.dtype.type(value)
    return np.isnan(batch) if np.isnan(value) else batch == value


def _rows(name: str, value: Any) -> NDArray[Any]:
    return np.zeros((0, 0)) if isinstance(value, list | tuple) and not value else to_array(name, value, 2)


def _mask(value: Any) -> NDArray[np.bool_]:
    mask = _rows("attention_mask", value)
    if not np.isin(mask, (0, 1)).all():
        raise ValueError("smartpad: an attention mask holds only 0 and 1. Make one with create_padding_mask.")
    return mask.astype(bool)
