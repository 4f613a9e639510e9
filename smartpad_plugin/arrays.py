"""Reads the lists, arrays and tensors that the public functions take, without importing torch."""

import struct
import sys
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def to_array(name: str, value: Any, *dimensions: int) -> NDArray[Any]:
    if is_tensor(value):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"smartpad: the rows of `{name}` differ in length. Pad them with pad_sequences.") from None
    if array.dtype.kind not in "iubf" or array.ndim not in dimensions:
        wanted = " or ".join(f"{count}-D" for count in dimensions)
        raise TypeError(f"smartpad: `{name}` must be a {wanted} list, array or tensor of numbers.")
    return array


def to_lengths(value: Any, name: str = "lengths") -> Ints:
    if type(value) is list:
        with suppress(struct.error):  # It unboxes Python integers several times as fast as NumPy does.
            value = np.frombuffer(struct.Struct(f"{len(value)}q").pack(*value), dtype=np.int64)
    array = to_array(name, value, 1)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"smartpad: `{name}` must hold integers, not {array.dtype}.")
    lengths = array.astype(np.int64, copy=False)
    if lengths.size and lengths.min() < 0:
        raise ValueError(f"smartpad: {name}[{lengths.argmin()}] is {lengths.min()}. A length cannot be negative.")
    return lengths


def positive(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"smartpad: `{name}` must be a positive integer, not {value!r}.")
    return int(value)


def like(model: object, array: NDArray[Any]) -> Any:
    """A tensor on the device of `model` if that is a tensor, and otherwise the array."""
    return sys.modules["torch"].from_numpy(array).to(getattr(model, "device", None)) if is_tensor(model) else array


def ranges(starts: Ints, counts: Ints) -> Ints:
    """`counts[i]` consecutive numbers from each `starts[i]`, joined."""
    joined: Ints = (starts - (counts.cumsum() - counts)).repeat(counts)
    joined += np.arange(len(joined))
    return joined
