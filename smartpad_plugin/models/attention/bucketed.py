"""Attention over a flat row by a function that knows no boundaries: in a few calls, each on a batch of padded rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...arrays import Ints
from ...device.copies import to_device
from ...passes.buckets import Lookup, into_buckets, padded
from ...passes.spans import Spans, pick

AttendRows = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Takes [rows, heads, tokens, size] and a mask, and returns [rows, tokens, heads, size]. No mask means causal."""

# An eager call is worth this share of the row's scores, which gives about three. Long samples get a call each.
_CALL_SHARE = 0.4
_MOST_CALL_COST = 1 << 21
# SDPA launches so many times fewer operators.
_SDPA_CALLS = 5
# A GPU's kernel would copy a mask of any other width in every layer.
_MULTIPLE = 8
_SHORTEST_ROUNDED = 200


class _Bucket(NamedTuple):
    queries: Ints
    """[rows, width]: places in the flat row."""
    keys: Ints
    key_counts: Ints


def arrange(own: Ints, keys: Ints, eager: bool, width: int) -> tuple[list[Ints], Ints, NDArray[np.bool_]]:
    """The spans of each bucket, each span's queries and keys, and whether it is a branch under a mask.

    `own` has each span's tokens, and `keys` those with its shared start.
    """
    # A branch computes only its own queries, under a mask. But a mask makes SDPA compute every score, and may take
    # more memory than keys and values. The branch then gets its start's queries too, and the causal kernel.
    masked = (own < keys).any() & (eager | ((2 * own <= keys) & (own <= 2 * width)))
    asked = np.where(masked, own, keys)
    exact = np.c_[asked, keys]
    shapes = -(-exact // _MULTIPLE) * _MULTIPLE
    if not eager:  # Without a mask, the multiple is not worth more than a few percent of memory.
        shapes = np.where((masked | (keys >= _SHORTEST_ROUNDED))[:, None], shapes, exact)
    cost = min(int(_CALL_SHARE * shapes.prod(axis=1).sum()), _MOST_CALL_COST) // (1 if eager else _SDPA_CALLS)
    # Eager attention's memory is in its scores. SDPA's is in its positions, so their padding weighs as much again.
    priced = shapes + np.array([0 if eager else int(asked @ keys / keys.sum()), 0])
    kinds = (kind for kind in (np.flatnonzero(masked), np.flatnonzero(~masked)) if len(kind))
    return [kind[group] for kind in kinds for group in into_buckets(priced[kind], cost)], shapes, masked


def _own_and_keys(spans: Spans) -> tuple[Ints, Ints]:
    return np.array(spans.lengths[: len(spans.keys)]), np.array(spans.key_lengths[: len(spans.keys)])


class Buckets:
    """The tables and masks of one pass, which all layers of one kind share.

    `eager` says that the function makes every score, and needs a mask. `width` is that of a token's queries, over all
    heads. `sees` is the model's own rule for the mask, where it has more than a causal one.
    """

    def __init__(
        self, spans: Spans, eager: bool, width: int, window: int | None, sees: Callable[..., Tensor] | None = None
    ) -> None:
        self._spans, self._eager, self._window, self._sees = spans, eager, window, sees
        self._masks: dict[tuple[torch.dtype, torch.device], list[Tensor | None]] = {}
        own, keys = _own_and_keys(spans)
        groups, shapes, masked = arrange(own, keys, eager, width)
        asked = np.where(masked, own, keys)

        self._buckets: list[_Bucket] = []
        # The padding at the row's end needs no attention. It gets the first token's, as it has that token's id.
        back, start = np.full(spans.total, -1), 0
        for group in groups:
            height, length = shapes[group].max(axis=0).tolist()
            queries = padded([spans.keys[span][-asked[span] :] for span in group], height)
            self._buckets.append(_Bucket(queries, padded([spans.keys[span] for span in group], length), keys[group]))
            for span in group:
                back[spans.keys[span][-own[span] :]] = start + np.arange(asked[span] - own[span], asked[span])
                start += height
        self._back = Lookup(np.where(back < 0, back[0], back))
        self._queries = Lookup(np.concatenate([bucket.queries.ravel() for bucket in self._buckets]))
        self._keys = Lookup(np.concatenate([bucket.keys.ravel() for bucket in self._buckets]))

    def attend(self, attend: AttendRows, query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
        """Takes [1, heads, tokens, size], and returns [1, tokens, heads, size]. `dtype` is the masks'."""
        if (dtype, query.device) not in self._masks:
            self._masks[dtype, query.device] = [self._mask(bucket, dtype, query.device) for bucket in self._buckets]
        queries = _in_rows(self._queries(_by_token(query)), [bucket.queries.shape for bucket in self._buckets])
        keys, values = (self._keys_in_rows(_by_token(states)) for states in (key, value))
        with _without_cudnn():
            parts = [
                output.flatten(0, 1) for output in map(attend, queries, keys, values, self._masks[dtype, query.device])
            ]
        return self._back(torch.cat(parts) if len(parts) > 1 else parts[0])[None]

    def _keys_in_rows(self, states: Tensor) -> list[Tensor]:
        if self._spans.forks:
            states = pick(states.flatten(1), self._keys.on(states.device)).unflatten(1, states.shape[1:])
        else:
            states = self._keys(states)
        return _in_rows(states, [bucket.keys.shape for bucket in self._buckets])

    def _mask(self, bucket: _Bucket, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        """None lets SDPA use its causal kernel. Padding comes after a row's tokens, so none of them sees it."""
        length, square = bucket.keys.shape[1], np.array_equal(bucket.queries, bucket.keys)
        window = self._window if self._window and self._window < bucket.key_counts.max() else None
        if square and not (self._eager or window or self._sees):
            return None
        along = torch.arange(length, device=device)
        if self._sees:
            queries, keys, counts = (to_device(table, self._spans.device) for table in bucket)
            first = torch.tensor(0)  # Row and head. As an index on the device, it would wait for that device.
            seen = self._sees(first, first, queries[:, :, None], keys[:, None])
            visible = seen.to(device) & (along < counts.to(device)[:, None, None])
        else:
            positions = along[None] if square else to_device(self._spans.positions[bucket.queries], device)
            visible = along <= positions[:, :, None]
            if window:
                visible &= along > positions[:, :, None] - window
        return torch.full_like(visible, torch.finfo(dtype).min, dtype=dtype).masked_fill_(visible, 0)[:, None]


def takes_grouped_keys(device: torch.device) -> bool:
    """On a GPU, SDPA's efficient kernel does not, and the one that is left keeps every score."""
    return bool(device.type == "cpu")


def for_each_head(states: Tensor, heads: int) -> Tensor:
    return states[:, :, None].expand(-1, -1, heads // states.shape[1], -1, -1).flatten(1, 2)


def _by_token(states: Tensor) -> Tensor:
    """The gradients then join in the memory order that the projections expect."""
    return states.squeeze(0).transpose(0, 1)


def _in_rows(states: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    parts = states.split([rows * width for rows, width in shapes]) if len(shapes) > 1 else [states]
    return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN plans anew for each shape, and nearly every pass has others."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)
