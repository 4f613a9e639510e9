"""Every patch of LLaMA-Factory's private names. The host has no plugin interface, so they are patched in place.

- `hparams.parser._parse_args` rejects unknown keys, and every parser calls it as a module global.
- `data.loader._get_preprocessed_dataset` is the last place before tokenising that has the tokenizer and the limit.
- Workflows import their collators by name, so each trainer's `__init__` is the first place that sees one.
- The v1 engine has its own parser, which is patched only to say that smartpad does not work there.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from smartpad_plugin.config.files import load_config, with_overrides
from smartpad_plugin.config.settings import disabled_by_environment, is_configured
from smartpad_plugin.run import Run, stand_aside

from . import runs
from .arguments import FORK_KEYS, split
from .facts import HOST
from .modules import HPARAMS, LOADER, TRAINERS, V1_PARSER

_PATCHED = "_smartpad_patched"


def patch(module: ModuleType) -> None:
    if module.__name__ == HPARAMS:
        _patch_parser(sys.modules.get(f"{HPARAMS}.parser"))
    elif module.__name__ == LOADER:
        _route(module, "_get_preprocessed_dataset", _preprocess)
    elif module.__name__ == V1_PARSER:
        _route(module, "get_args", _get_v1_args)
    elif cls := getattr(module, TRAINERS[module.__name__], None):
        _route(cls, "__init__", _init)


def _route(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Send calls through `wrapper(original, ...)`, once."""
    original = getattr(owner, name, None)
    if original is None or hasattr(original, _PATCHED):
        return

    @wraps(original)
    def routed(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(routed, _PATCHED, True)
    setattr(owner, name, routed)


def _patch_parser(module: Any) -> None:
    if hasattr(module, "_parse_args") and hasattr(module, "read_args"):
        _route(module, "_parse_args", partial(_parse_args, module))
    elif not disabled_by_environment():
        # Any key of ours now meets the host's own error for unknown keys, which this warning explains.
        stand_aside(runs.new_log(), "hparams.parser._parse_args", runs.SUPPORTED, configured=False)


def _parse_args(
    module: Any, original: Callable[..., Any], parser: Any, args: Any = None, *rest: Any, **options: Any
) -> Any:
    host_keys = {field.name for cls in parser.dataclass_types for field in dataclasses.fields(cls)}
    config, remaining = split(module.read_args(args), host_keys)
    parsed = original(parser, remaining, *rest, **options)
    runs.after_parsing(config, host_keys, parsed)
    return parsed


def _preprocess(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if run := runs.run_of(given["training_args"]):
        is_eval = given.get("is_eval", False)
        given["data_args"] = runs.before_tokenising(run, given["tokenizer"], given["data_args"], is_eval)
    return original(**given)


def _init(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    if run := runs.run_of(trainer.args):
        runs.after_building(run, trainer)


def _get_v1_args(original: Callable[..., Any], args: Any = None) -> Any:
    given = sys.argv[1:] if args is None else args
    if args is None and given and given[0].endswith((".yaml", ".yml", ".json")):
        given = with_overrides(load_config(Path(given[0])), given[1:])
    config, remaining = split(given, FORK_KEYS)
    Run.start(config, HOST, runs.new_log())
    return original(remaining if is_configured(config) else args)
