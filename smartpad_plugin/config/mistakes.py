"""Finds keys and names in a config that are meant for smartpad or read by it, but are misspelled or misplaced."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from ..errors import ConfigError
from .settings import BLOCK_KEY, BLOCK_KEYS, MULTIPLE_KEY

# The hosts have keys of these names.
HOSTS_KEYS = ("packing", "strict")
# A config may have these for another program.
_COMMON = ("enabled", "batching", "checkpointing", "eval_packing", "packing_strategy", "pad_token", "padding_side")
# LLaMA-Factory's and Axolotl's names for one thing.
_TWINS = (("lora_rank", "lora_r"), ("cutoff_len", "sequence_len"), ("per_device_train_batch_size", "micro_batch_size"))
_LONGEST_NAME = 80


def nearest(word: str, known: Iterable[str], cutoff: float = 0.85) -> str | None:
    """The one of `known` that `word` may be a slip for. Letter case does not count."""
    by_lower = {name.lower(): name for name in known}
    found = get_close_matches(word[:_LONGEST_NAME].lower(), list(by_lower), 1, cutoff)
    return by_lower[found[0]] if found else None


def check_top_level(config: Mapping[str, Any], host_keys: Collection[str] = ()) -> list[str]:
    """Raises for a key that can only be a slip, and returns a warning for each that may be one."""
    warnings, known = [], {BLOCK_KEY, MULTIPLE_KEY, *HOSTS_KEYS, *host_keys}
    for key in sorted(key for key in config.keys() - known if isinstance(key, str)):
        inner = nearest(re.sub(r"^smart[-_ ]?pad[._]", "", key, flags=re.IGNORECASE), BLOCK_KEYS, 0.9)
        is_block = BLOCK_KEY in key.lower() and BLOCK_KEY not in config and isinstance(config[key], Mapping)
        if inner:
            problem = f"`{key}` does nothing at the top level. Write it in the block: `{BLOCK_KEY}: {{{inner}: ...}}`."
            if inner not in _COMMON or key.lower().startswith("smart"):
                raise ConfigError(problem)
            warnings.append(problem)
        elif right := (is_block and BLOCK_KEY) or nearest(key, [BLOCK_KEY], 0.8) or nearest(key, [MULTIPLE_KEY], 0.9):
            raise ConfigError(f"unknown key `{key}`. Did you mean `{right}`?")
    return warnings


def unknown_value(key: str, value: str | None, known: Collection[str]) -> Iterator[str]:
    """A warning, since a newer host may have more."""
    if value is not None and value not in known:
        hint = f"Did you mean `{right}`?" if (right := nearest(value, known, 0.6)) else f"Known: {', '.join(known)}."
        yield f"`{key}: {value[:_LONGEST_NAME]}` is not one that smartpad knows. {hint}"


class WatchedConfig(dict[str, Any]):
    """Notes the keys that are asked for."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._asked: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        return super().get(key, default)

    def near_misses(self, keys: Iterable[str]) -> Iterator[str]:
        """A warning for each of `keys` that nothing has read, and that looks like one that was read."""
        for key in sorted(set(keys) - self._asked):
            twins = (twin for pair in _TWINS if key in pair for twin in pair if twin in self._asked)
            is_for_evaluation = "eval_" in key  # Many keys have such a twin.
            if right := next(twins, None) or (not is_for_evaluation and nearest(key, self._asked, 0.865)):
                yield f"`{key}` changes nothing in this plan. Did you mean `{right}`?"
