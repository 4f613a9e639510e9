"""Finds the lengths in a model's config past which it behaves otherwise: windows, chunks and top-k of keys."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_THRESHOLD = re.compile("window|chunk|top_?k|local_att|block_size")
# Neither layers nor experts are positions, and a scan gives the same result in chunks of any size.
_OTHER = re.compile("layer|expert|moe|group|^top_?k$|^(mamba_)?chunk_size|weight|quant")
# The mask interface hands these over, at any size.
_GIVEN_TO_MASKS = re.compile("sliding_window")
_CHOOSES_KEYS = re.compile("top_?k|keep_window")

_SHORTEST_PROBE = 70
_LONGEST_PROBE = 170
_MARGIN = 9


def probe_length(config: Any, limit: int | None) -> int:
    """Of the probe's long sample. No sample of the run is longer than `limit`."""
    reachable = [size + _MARGIN for _, size in _thresholds(config) if size + _MARGIN <= _LONGEST_PROBE]
    length = max([_SHORTEST_PROBE, *reachable])
    return min(length, limit or length)


def unprobed(config: Any, longest: int | None, causal: bool = True) -> str | None:
    """Why rows of up to `longest` tokens may meet a window or a chunk that the probe does not."""
    for name, size in _passed(config, longest):
        if size + _MARGIN > _LONGEST_PROBE and not (causal and _GIVEN_TO_MASKS.match(name)):
            return f"the probe cannot reach past the model's `{name}` of {size}"
    return None


def chooses_keys(config: Any, longest: int | None) -> str | None:
    """Ties between keys are broken by the width of the row, and a probe may not meet one."""
    found = (name for name, _ in _passed(config, longest) if _CHOOSES_KEYS.search(name))
    return next((f"attention keeps the best keys by `{name}`, which depends on the padding" for name in found), None)


def _passed(config: Any, longest: int | None) -> list[tuple[str, int]]:
    return [(name, size) for name, size in _thresholds(config) if longest is None or longest > size]


def _thresholds(config: Any) -> Iterator[tuple[str, int]]:
    for name, value in (config if isinstance(config, Mapping) else config.to_dict()).items():
        if not isinstance(name, str) or _OTHER.search(name):
            continue
        if isinstance(value, Mapping):
            yield from _thresholds(value)
        elif _THRESHOLD.search(name):
            sizes = value if isinstance(value, list | tuple) else [value]
            yield from ((name, size) for size in sizes if type(size) is int and size > 1)
