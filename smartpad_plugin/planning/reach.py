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


def scales_with_rows(config: Mapping[str, Any], longest: int | None) -> str | None:
    """Why the width of a row of up to `longest` tokens changes the output, although a probe may not show it."""
    # Ties between keys are broken by the width of the row.
    for name in (name for name, _ in _passed(config, longest) if _CHOOSES_KEYS.search(name)):
        return f"attention keeps the best keys by `{name}`, which depends on the padding"
    given = config.get("rope_parameters") or config.get("rope_scaling")
    for rope in (entry for entry in (given, *getattr(given, "values", tuple)()) if isinstance(entry, Mapping)):
        if (kind := rope.get("rope_type", rope.get("type"))) in ("dynamic", "longrope", "su"):
            original = rope.get("original_max_position_embeddings") or config.get("original_max_position_embeddings")
            threshold = config.get("max_position_embeddings") if kind == "dynamic" else original
            if longest is None or not isinstance(threshold, int) or longest > threshold:
                return f"{kind} RoPE scales with the longest row of a micro-batch"
    return None


def sliding_window(config: Mapping[str, Any]) -> int | None:
    """If any layer has one."""
    slides = "sliding_attention" in (config.get("layer_types") or ["sliding_attention"])
    return config.get("sliding_window") if slides else None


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
