"""The two runs of a comparison, from the command line's configs and overrides."""

import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.files import load_config, names_a_file, with_overrides
from ..config.mistakes import HOSTS_KEYS
from ..config.settings import BLOCK_KEY, BLOCK_KEYS, MULTIPLE_KEY
from ..config.values import block
from ..errors import ConfigError

_FORCED: dict[str, dict[str, Any]] = {"off": {"packing": False, "eval_packing": None}, "on": {"packing": True}}
_SECRET = re.compile(r"(?<!pad_|eos_|bos_|unk_)token\b|api_?key|secret|password|webhook|://[^/]*@", re.I)


@dataclass(frozen=True)
class Side:
    name: str
    path: Path
    overrides: list[str]
    """As they may be shown, which is without credentials."""
    keys: dict[str, Any]


def read_sides(config: Path, words: Sequence[str], packing: bool) -> tuple[Side, Side]:
    """A further config is the second side's. An override is for both sides, or for the one that it begins with."""
    files = [word for word in words if names_a_file(word)]
    if len(files) > 1:
        raise ConfigError(f"compare takes one config or two, not {len(files) + 1}.")
    own: dict[str, list[str]] = {name: [] for name in (("off", "on") if packing else ("stock", "smartpad"))}
    shared: list[str] = []
    for word in (override for override in words if override not in files):
        side, colon, _ = word.partition("=")[0].partition(":") if "=" in word else ("", "", "")
        if colon and side not in own:
            first, second = own
            raise ConfigError(f"there is no side {reprlib.repr(side)}. Begin the override with {first}: or {second}:.")
        (own[side] if colon else shared).append(_checked(word.removeprefix(f"{side}:")))
    if any(re.match(rf"{BLOCK_KEY}[.=]", word) for word in own.get("stock", ())):
        raise ConfigError(
            "the stock side runs without smartpad. Begin that override with smartpad: in place of stock:."
        )

    def side_of(name: str, path: Path) -> Side:
        keys = with_overrides(load_config(path), given := [*shared, *own[name]])
        settings = {**block(BLOCK_KEY, keys.get(BLOCK_KEY)), "enabled": True}
        keys[BLOCK_KEY] = {"enabled": False} if name == "stock" else settings | _FORCED.get(name, {})
        shown = [f"{override.partition('=')[0]}=..." if _SECRET.search(override) else override for override in given]
        return Side(f"packing {name}" if packing else name, path, shown, keys)

    first, second = own
    return side_of(first, config), side_of(second, Path(files[0]) if files else config)


def _checked(word: str) -> str:
    """Axolotl ignores a key that it does not know, so these slips would compare something else."""
    key = word.partition("=")[0]
    if key in BLOCK_KEYS and key not in HOSTS_KEYS:
        raise ConfigError(f"`{key}` is a key of smartpad's block. Write {BLOCK_KEY}.{key}=..., also after a side.")
    if key.startswith("stock."):
        raise ConfigError("a side ends in a colon. Write stock: in place of stock. before the key.")
    return word


def differing_keys(first: Side, second: Side) -> list[str]:
    """Those of the host's that may change the training."""
    keys = (first.keys.keys() | second.keys.keys()) - {BLOCK_KEY, MULTIPLE_KEY, "output_dir", "dataset_prepared_path"}
    return sorted(str(key) for key in keys if first.keys.get(key) != second.keys.get(key))
