"""The errors that smartpad raises on purpose."""

import reprlib


class SmartPadError(Exception):
    """A problem that the message alone explains."""

    def __str__(self) -> str:
        return f"smartpad: {super().__str__()}"


class ConfigError(SmartPadError, ValueError):
    """A setting, or a combination of settings, that cannot work."""


class PluginError(SmartPadError):
    """A plugin that failed to load or broke a hook's contract."""


def bad_value(key: str, value: object, accepted: str) -> ConfigError:
    return ConfigError(f"`{key}` cannot be {reprlib.repr(value)}. Accepted: {accepted}.")
