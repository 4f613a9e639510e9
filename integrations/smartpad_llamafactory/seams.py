"""Every touch of LLaMA-Factory's private names. The host has no plugin interface, so these are patched in place.

- `hparams.parser._parse_args` rejects unknown keys, and every parser calls it as a module global.
- Workflows import their collators by name, so each trainer's `__init__` is the first place that sees one.
"""

import dataclasses
import logging
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any
from weakref import finalize

from smartpad_plugin.config.settings import OUR_KEYS, disabled_by_environment
from smartpad_plugin.run import RankZeroLog, Run, stand_aside
from smartpad_plugin.trainer.attach import attach_run

from .arguments import FORK_KEYS, split
from .facts import HOST
from .watcher import HPARAMS, TRAINERS

_SUPPORTED = "LLaMA-Factory 0.9.5"
_PATCHED = "_smartpad_patched"

# A child of the host's logger reaches its console and the web UI's log.
_LOGGER = logging.getLogger("llamafactory.smartpad")

# Trainers get `training_args` but no `data_args`, so what parsing saw waits here, under that object's id. An
# attribute would be pickled into checkpoints, which must load without smartpad.
_runs: dict[int, Run] = {}


def patch(module: ModuleType) -> None:
    if module.__name__ == HPARAMS:
        _patch_parser(sys.modules.get(f"{HPARAMS}.parser"))
    else:
        _patch_trainer(getattr(module, TRAINERS[module.__name__], None))


def _patch_parser(parser_module: Any) -> None:
    if not (hasattr(parser_module, "_parse_args") and hasattr(parser_module, "read_args")):
        # Any key of ours now meets the host's own error for unknown keys, which this warning explains.
        if not disabled_by_environment():
            stand_aside(RankZeroLog(_LOGGER), "hparams.parser._parse_args", _SUPPORTED, configured=False)
        return
    original = parser_module._parse_args
    if hasattr(original, _PATCHED):
        return

    @wraps(original)
    def parse_args(parser: Any, args: Any = None, *rest: Any, **options: Any) -> Any:
        host_keys = {field.name for cls in parser.dataclass_types for field in dataclasses.fields(cls)}
        config, remaining = split(parser_module.read_args(args), host_keys)
        parsed = original(parser, remaining, *rest, **options)
        for arguments in parsed:
            if hasattr(arguments, "per_device_train_batch_size"):
                _start_run(config, host_keys, arguments)
        return parsed

    setattr(parse_args, _PATCHED, True)
    parser_module._parse_args = parse_args


def _start_run(config: dict[str, Any], host_keys: set[str], training_args: Any) -> None:
    run = Run.start(config, HOST, RankZeroLog(_LOGGER))
    if not run.settings.enabled:
        return
    if run.facts.sharding.shards > 1 and host_keys.isdisjoint(FORK_KEYS):
        run.log.warning(
            "this LLaMA-Factory does not shard sequences. Batches are aligned for sequence parallelism, but every "
            "rank still computes whole sequences. Use a fork that knows `sequence_parallel_size`, or remove it."
        )
    if not _can_attach(run.facts.stage):
        configured = any(key in config for key in OUR_KEYS)
        stand_aside(run.log, f"a trainer that smartpad knows for stage {run.facts.stage}", _SUPPORTED, configured)
        return
    _runs[id(training_args)] = run
    finalize(training_args, _runs.pop, id(training_args), None)


def _can_attach(stage: str) -> bool:
    name = f"llamafactory.train.{stage}.trainer"
    if name not in TRAINERS:
        return False
    try:
        return hasattr(import_module(name), TRAINERS[name])
    except ImportError:
        return False


def _patch_trainer(cls: Any) -> None:
    if cls is None or hasattr(cls.__init__, _PATCHED):
        return
    original: Callable[..., None] = cls.__init__

    @wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if run := _runs.get(id(self.args)):
            attach_run(self, run)

    setattr(init, _PATCHED, True)
    cls.__init__ = init
