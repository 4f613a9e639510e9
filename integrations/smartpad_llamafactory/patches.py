"""Every patch of LLaMA-Factory's private names. The host has no plugin interface, so they are patched in place.

- `hparams.parser._parse_args` rejects unknown keys, and every parser calls it as a module global.
- `data.loader._get_preprocessed_dataset` is the last place before tokenising that has the tokenizer and the limit.
- Workflows import their collators by name, so each trainer's `__init__` is the first place that sees one.
- `Trainer._build_accelerator_args`, within that `__init__`, is the last place at which FP8 can be turned on.
- `train.tuner` calls `load_model` only to export, and then saves that model and the tokenizer that it passed.
- The v1 engine has its own parser, which is patched only to say that smartpad does not work there.

A run that needs an internal which the host lacks gets a warning, or stops if its config sets smartpad's keys.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial, wraps
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils.checkpoint import checkpoint

from smartpad_plugin.config.files import load_config, with_overrides
from smartpad_plugin.config.mistakes import check_top_level
from smartpad_plugin.config.settings import disabled_by_environment, is_configured
from smartpad_plugin.errors import ConfigError
from smartpad_plugin.patching import patch_attr, wrap_method
from smartpad_plugin.run import Run, stand_aside
from smartpad_plugin.trainer.attach import attachment_of

from . import export, runs
from .arguments import FORK_KEYS, Arguments, split
from .fp8 import with_fp8
from .keys import HOST
from .modules import HPARAMS, LOADER, TRAINERS, TUNER, V1_PARSER

_PATCHED = "_smartpad_patched"
_PREPROCESS = "_get_preprocessed_dataset"
_ACCELERATOR_ARGUMENTS = "_build_accelerator_args"


def patch(module: ModuleType) -> None:
    if module.__name__ == HPARAMS:
        parser = sys.modules.get(f"{HPARAMS}.parser")
        if not (hasattr(parser, "read_args") and _route(parser, "_parse_args", partial(_parse_args, parser))):
            _without_parser("hparams.parser._parse_args")
    elif module.__name__ == LOADER:
        _route(module, _PREPROCESS, _preprocess, needs=("data_args", "training_args", "tokenizer", "is_eval"))
    elif module.__name__ == TUNER:
        _route(module, "load_model", _load_for_export, needs=("tokenizer", "model_args"))
    elif module.__name__ == V1_PARSER:
        if not _route(module, "get_args", _get_v1_args):
            _without_parser("v1.config.arg_parser.get_args")
    elif cls := getattr(module, TRAINERS[module.__name__], None):
        _route(cls, "__init__", _init)


def _route(owner: Any, name: str, wrapper: Callable[..., Any], needs: tuple[str, ...] = ()) -> bool:
    """Send calls through `wrapper(original, ...)`, once. False if there is no function with the parameters `needs`."""
    original = getattr(owner, name, None)
    if original is None or not set(needs) <= inspect.signature(original).parameters.keys():
        return False
    if hasattr(original, _PATCHED):
        return True

    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(patched, _PATCHED, True)
    setattr(owner, name, patched)
    return True


def _find(module: str, name: str) -> Any:
    try:
        return getattr(import_module(module), name, None)
    except ImportError:
        return None


def _missing_internal(stage: str) -> str | None:
    trainer = f"llamafactory.train.{stage}.trainer"
    if trainer not in TRAINERS or _find(trainer, TRAINERS[trainer]) is None:
        return f"a trainer that smartpad knows for stage {stage}"
    return None if hasattr(_find(LOADER, _PREPROCESS), _PATCHED) else f"data.loader.{_PREPROCESS} as smartpad knows it"


def _missing_export_internal() -> str | None:
    return None if hasattr(_find(TUNER, "load_model"), _PATCHED) else "train.tuner.load_model as smartpad knows it"


def _without_parser(internal: str) -> None:
    """smartpad will never get the config. The host rejects our keys, but not under ALLOW_EXTRA_ARGS."""
    if disabled_by_environment():
        return
    configured = False
    with suppress(ConfigError):  # The command line may be another program's.
        configured = is_configured(split(_command_line(), FORK_KEYS)[0])
    stand_aside(runs.new_log(), internal, runs.SUPPORTED, configured)


def _command_line() -> Arguments:
    """A config file with its overrides, or options. The host takes its subcommand out of `sys.argv` at some point."""
    words = sys.argv[1:]
    for index, word in enumerate(words[:2]):
        if word.endswith((".yaml", ".yml", ".json")) and not words[0].startswith("-"):
            return with_overrides(load_config(Path(word)), words[index + 1 :])
    return words


def _parse_args(
    module: Any, original: Callable[..., Any], parser: Any, args: Any = None, *rest: Any, **options: Any
) -> Any:
    host_keys = {field.name for cls in parser.dataclass_types for field in dataclasses.fields(cls)}
    config, remaining = split(module.read_args(args), host_keys)
    if not disabled_by_environment():  # Before the host rejects such a key, without a word of the right one.
        check_top_level(config, host_keys)
    parsed = original(parser, remaining, *rest, **options)
    runs.after_parsing(config, host_keys, parsed, _missing_internal)
    export.after_parsing(config, parsed, _missing_export_internal)
    return parsed


def _preprocess(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if run := runs.run_of(given["training_args"]):
        is_eval = given.get("is_eval", False)
        given["data_args"] = runs.before_tokenising(run, given["tokenizer"], given["data_args"], is_eval)
    return original(**given)


def _load_for_export(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    model = original(*args, **kwargs)
    export.before_saving(given["model_args"], given["tokenizer"], model)
    return model


def _init(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    run = runs.run_of(kwargs.get("args"))
    asks_for_fp8 = getattr(kwargs.get("args"), "fp8", False)  # In 0.9.4 it is an argument of the model.
    with ExitStack() as stack:
        if run and run.facts.training and asks_for_fp8 and hasattr(trainer, _ACCELERATOR_ARGUMENTS):
            stack.enter_context(wrap_method(trainer, _ACCELERATOR_ARGUMENTS, partial(with_fp8, run, trainer)))
            if kwargs["args"].fp8_backend == "te" and not find_spec("transformer_engine"):  # The host would import it.
                stack.enter_context(patch_attr(kwargs["args"], fp8=False))
        original(trainer, *args, **kwargs)
    if run := runs.run_of(trainer.args):
        runs.after_building(run, trainer)
        attachment = attachment_of(trainer)
        if attachment and attachment.strategy.fixes_sizes and not trainer.is_deepspeed_enabled:
            _checkpoint_plainly(trainer.model)


def _checkpoint_plainly(model: Any) -> None:
    """The host's wrapper breaks a compiled graph at every layer. It helps the reentrant kind, which this replaces."""
    for module in model.modules():
        wrapped = getattr(vars(module).get("_gradient_checkpointing_func"), "__wrapped__", None)
        if isinstance(wrapped, partial) and wrapped.func == checkpoint:
            module._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)


def _get_v1_args(original: Callable[..., Any], args: Any = None) -> Any:
    config, remaining = split(_command_line() if args is None else args, FORK_KEYS)
    Run.start(config, HOST, runs.new_log())
    return original(remaining if is_configured(config) else args)
