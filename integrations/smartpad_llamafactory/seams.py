"""Every touch of LLaMA-Factory's private names. The host has no plugin interface, so these are patched in place.

- `hparams.parser._parse_args` rejects unknown keys, and every parser calls it as a module global.
- `data.loader._get_preprocessed_dataset` is the last place before tokenising that has the tokenizer and the limit.
- Workflows import their collators by name, so each trainer's `__init__` is the first place that sees one.
- PPO has a loop of its own, which runs the models in `get_rewards` and `batched_forward_pass`.
- The v1 engine has its own parser, which is patched only to say that smartpad does not work there.
"""

import copy
import dataclasses
import inspect
import logging
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import finalize

from smartpad_plugin.config.facts import RunFacts
from smartpad_plugin.config.files import load_config, with_overrides
from smartpad_plugin.config.settings import OUR_KEYS, UNCUT, disabled_by_environment
from smartpad_plugin.run import RankZeroLog, Run, stand_aside
from smartpad_plugin.tokens import set_pad_token
from smartpad_plugin.trainer.attach import attach_run
from smartpad_plugin.trainer.attachment import Attachment
from smartpad_plugin.trainer.guard import install_guard

from .arguments import FORK_KEYS, split
from .facts import HOST
from .watcher import HPARAMS, LOADER, TRAINERS, V1_PARSER

_SUPPORTED = "LLaMA-Factory 0.9.5"
_PATCHED = "_smartpad_patched"
_DOES_NOT_SHARD = (
    "this LLaMA-Factory does not shard sequences. Batches are aligned for sequence parallelism, but every rank still "
    "computes whole sequences. Use a fork that knows `sequence_parallel_size`, or remove it."
)

# A child of the host's logger reaches its console and the web UI's log.
_LOGGER = logging.getLogger("llamafactory.smartpad")

# Trainers get `training_args` but no `data_args`, so what parsing saw waits here, under that object's id. An
# attribute would be pickled into checkpoints, which must load without smartpad.
_runs: dict[int, Run] = {}


def patch(module: ModuleType) -> None:
    if module.__name__ == HPARAMS:
        _patch_parser(sys.modules.get(f"{HPARAMS}.parser"))
    elif module.__name__ == LOADER:
        _patch_loader(module)
    elif module.__name__ == V1_PARSER:
        _patch_v1_parser(module)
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
                _switch_off_host_packing(_runs.get(id(arguments)), parsed)
        return parsed

    setattr(parse_args, _PATCHED, True)
    parser_module._parse_args = parse_args


def _switch_off_host_packing(run: Run | None, parsed: Any) -> None:
    for arguments in parsed:
        if run and run.settings.packing and hasattr(arguments, "neat_packing"):
            arguments.packing = arguments.neat_packing = False
            arguments.cutoff_len = run.facts.max_length  # The host has taken 1 off for its own packer.


def _patch_loader(module: Any) -> None:
    original = getattr(module, "_get_preprocessed_dataset", None)
    if original is None or hasattr(original, _PATCHED):
        return

    @wraps(original)
    def preprocess(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if run := _runs.get(id(given["training_args"])):
            reason = set_pad_token(given["tokenizer"], run.settings.pad_token, run.facts.model.vocabulary)
            run.pad_token_reason = run.pad_token_reason or reason
            packed = not given.get("is_eval") or (run.settings.packs_evaluation and not run.facts.wants_predictions)
            if run.settings.splits_samples and packed:
                given["data_args"] = copy.copy(given["data_args"])
                given["data_args"].cutoff_len = UNCUT
        return original(**given)

    setattr(preprocess, _PATCHED, True)
    module._get_preprocessed_dataset = preprocess


def _patch_v1_parser(module: Any) -> None:
    original = getattr(module, "get_args", None)
    if original is None or hasattr(original, _PATCHED):
        return

    @wraps(original)
    def get_args(args: Any = None) -> Any:
        given = sys.argv[1:] if args is None else args
        if args is None and given and given[0].endswith((".yaml", ".yml", ".json")):
            given = with_overrides(load_config(Path(given[0])), given[1:])
        config, remaining = split(given, FORK_KEYS)
        Run.start(config, HOST, RankZeroLog(_LOGGER))
        return original(remaining if any(key in config for key in OUR_KEYS) else args)

    setattr(get_args, _PATCHED, True)
    module.get_args = get_args


def _start_run(config: dict[str, Any], host_keys: set[str], training_args: Any) -> None:
    def on_this_host(facts: RunFacts) -> RunFacts:
        if facts.sharding.shards == 1 or not host_keys.isdisjoint(FORK_KEYS) or config.keys().isdisjoint(FORK_KEYS):
            return facts
        sharding = dataclasses.replace(facts.sharding, engine="none")
        return dataclasses.replace(facts, sharding=sharding, warnings=(*facts.warnings, _DOES_NOT_SHARD))

    run = Run.start(config, HOST, RankZeroLog(_LOGGER), on_this_host)
    if not run.settings.enabled:
        return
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


def _attach(trainer: Any, run: Run) -> None:
    if run.facts.stage == "ppo":
        install_guard(Attachment(trainer, run), ("get_rewards", "batched_forward_pass"))
    else:
        attach_run(trainer, run)


def _patch_trainer(cls: Any) -> None:
    if cls is None or hasattr(cls.__init__, _PATCHED):
        return
    original: Callable[..., None] = cls.__init__

    @wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if run := _runs.get(id(self.args)):
            _attach(self, run)

    setattr(init, _PATCHED, True)
    cls.__init__ = init
