"""Keeps the pad token in `llamafactory-cli export`, which starts again from the base model's tokenizer."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import finalize

from smartpad_plugin.config.hub import Hub
from smartpad_plugin.config.settings import is_configured, read_settings
from smartpad_plugin.config.tokenizer import read_special_tokens
from smartpad_plugin.data.tokens import embedding_rows, set_pad_token, share_pad_id
from smartpad_plugin.errors import ConfigError
from smartpad_plugin.run import stand_aside

from .runs import SUPPORTED, new_log

# `smartpad.pad_token`, under the id of the `model_args` that were parsed with it.
_wanted: dict[int, str] = {}


def after_parsing(config: dict[str, Any], parsed: Sequence[Any], missing_internal: Callable[[], str | None]) -> None:
    model_args = next((arguments for arguments in parsed if getattr(arguments, "export_dir", None)), None)
    if model_args is None or not (settings := read_settings(config)).enabled:
        return
    if internal := missing_internal():
        stand_aside(new_log(), internal, SUPPORTED, is_configured(config))
        return
    _wanted[id(model_args)] = settings.pad_token
    finalize(model_args, _wanted.pop, id(model_args), None)


def before_saving(model_args: Any, tokenizer: Any, model: Any) -> None:
    wanted, log = _wanted.get(id(model_args)), new_log()
    if wanted is None:
        return
    if wanted != "auto":
        log.info(set_pad_token(tokenizer, wanted, embedding_rows(model)))
    elif (trained := _adapters_pad_token(model_args)) is None or trained == tokenizer.pad_token:
        return
    else:
        try:
            set_pad_token(tokenizer, trained, embedding_rows(model))
        except ConfigError:
            log.warning(f"the adapter's pad token {trained!r} is not in this model, so {tokenizer.pad_token!r} stays.")
            return
        log.info(f"pad token: {trained!r}, with which the adapter was trained")
    share_pad_id(model, tokenizer.pad_token_id)


def _adapters_pad_token(model_args: Any) -> str | None:
    adapter = (model_args.adapter_name_or_path or [None])[-1]
    hub = Hub(model_args.model_revision, model_args.cache_dir, token=model_args.hf_hub_token)
    return read_special_tokens(adapter, hub).get("pad_token")
