"""Takes smartpad's keys out of LLaMA-Factory's arguments, which are a dict or an argv list."""

from collections.abc import Collection
from typing import Any

from smartpad_plugin.config.files import parse_value
from smartpad_plugin.config.settings import BLOCK_KEY, OUR_KEYS
from smartpad_plugin.config.values import block
from smartpad_plugin.errors import ConfigError, bad_value

# Forks add these. The stock host would reject them.
FORK_KEYS = ("sequence_parallel_size", "sequence_parallel_mode", "alst_ulysses_degree")

Arguments = dict[str, Any] | list[str]


def split(arguments: Arguments, host_keys: Collection[str]) -> tuple[dict[str, Any], Arguments]:
    """Return the whole config as a dict, and what is left for the host.

    `arguments` stays as it is, because the host parses it several times and Ray ships it to its workers.
    """
    taken = {*OUR_KEYS, *(key for key in FORK_KEYS if key not in host_keys)}
    if isinstance(arguments, dict):
        return dict(arguments), {key: value for key, value in arguments.items() if key not in taken}

    config: dict[str, Any] = {}
    rest = []
    for words in _options(arguments):
        option, equals, inline = words[0].partition("=")
        key, _, inner = option.removeprefix("--").replace("-", "_").partition(".")
        value = inline if equals else words[1] if len(words) > 1 else True
        if key == BLOCK_KEY:
            given = {inner: value} if inner else block(key, _inline_block(value))
            config[key] = {**config.get(key, {}), **given}
        else:
            config[key] = value
        rest.extend(words[1 if equals else 2 :] if key in taken else words)
    return config, rest


def _options(argv: list[str]) -> list[list[str]]:
    options: list[list[str]] = []
    for word in argv:
        if word.startswith("--") or not options:
            options.append([])
        options[-1].append(word)
    return options


def _inline_block(value: object) -> object:
    try:
        return parse_value(BLOCK_KEY, str(value))
    except ConfigError:
        raise bad_value(BLOCK_KEY, value, "a block such as '{strict: true}'") from None
