"""What the command line needs of a host in order to run it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pluggy

from ..arrays import Ints
from ..errors import ConfigError

MOST_STREAMED = 50_000


@dataclass(frozen=True)
class MediaInfo:
    """What a model with towers gets besides the ids."""

    model: Any
    """Its transformers config."""
    contents: Sequence[Hashable]
    """For each sample, a value that is equal only for equal media, and empty without any."""
    blanks: tuple[int, int] = (0, 0)
    """How many masked tokens the host adds to the first row of a micro-batch without media, and of one with some."""


@dataclass(frozen=True)
class Tokenised:
    lengths: Ints
    """[samples, rows per sample], for the training data in the order of the data set."""
    held_out_tokens: int = 0
    """Of a split that the host makes after it has cut the samples."""
    seed: int | None = None
    """The seed of the host's shuffle, or None if the samples come in order."""
    ids: Iterable[Sequence[int]] = ()
    """Of each row, in the order of `lengths`. Read once at most. Without them, no shared tokens are predicted."""
    labels: Ints | None = None
    """How many tokens of each sample have a label. None stands for all."""
    media: MediaInfo | None = None


@dataclass(frozen=True)
class Packed:
    """An epoch of the host's own packing, in its order. Each field has an entry for each micro-batch."""

    tokens: Ints
    rows: Ints
    widths: Ints
    """Of its longest row, before the collator rounds that."""
    sizes: Ints | None = None
    """How many of `samples` it holds. Without these two, `plan --data` does not show the packs laid out."""
    samples: Tokenised | None = None
    """Those of all packs, in turn. Where a row's samples attend to each other, that row is one."""


class Driver(Protocol):
    """`tokenise` and `train` run in a process of their own, and only they may import the host.

    A driver may also have `packed(config, samples, folder)`, which returns the host's own packing of these `Tokenised`
    samples as `Packed`. Their `ids` are then a sequence. Without it, `plan --data` leaves that packing out.
    """

    package: str

    def output_dir(self, config: Mapping[str, Any]) -> str | None: ...

    def without_packing(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The config with the host's own packers turned off."""

    def tokenise(self, config: Mapping[str, Any], limit: int, folder: Path) -> Tokenised:
        """Tokenise without weights, with `limit` as the length limit. Write only to `folder`."""

    def trial_config(self, config: Mapping[str, Any], steps: int, folder: Path) -> dict[str, Any]:
        """A config that trains `steps` steps and logs each, writes only to `folder`, and uploads nothing."""

    def train(self, config: Path) -> None: ...


def shuffled(count: int, seed: int | None) -> Ints:
    """The order of a trainer's first epoch."""
    import torch

    if seed is None:
        return np.arange(count)
    return np.asarray(torch.randperm(count, generator=torch.Generator().manual_seed(seed)))


def without_keys(config: Mapping[str, Any], *beginnings: str) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not str(key).startswith(beginnings)}


def driver_for(manager: pluggy.PluginManager, host: str) -> Driver:
    driver: Driver | None = manager.hook.smartpad_driver(host=host)
    if driver is None or find_spec(driver.package) is None:
        raise ConfigError(
            f"this needs {host} itself, which is not installed here. Install smartpad into the host's environment "
            "and run it there."
        )
    return driver
