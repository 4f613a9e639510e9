"""Reads single values the way people type them: quoted, in any letter case, with stray spaces."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum
from numbers import Integral
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from ..errors import bad_value

# Less is a share, or a number whose unit was left out.
_FEWEST_BYTES = 100_000
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def word(value: object) -> str | None:
    return value.strip().lower() if isinstance(value, str) else None


def is_null(value: object) -> bool:
    return value is None or word(value) in ("null", "none", "~")


def whole_number(value: object) -> int | None:
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    text = word(value)
    return int(text) if text and re.fullmatch(r"[+-]?[0-9]{1,18}", text) else None


def flag(key: str, value: object, default: bool = False, accepted: str = "true or false") -> bool:
    if is_null(value):
        return default
    text = word(str(value)) if isinstance(value, str | int) else None
    if text not in _FLAGS:
        raise bad_value(key, value, accepted)
    return _FLAGS[text]


def count(key: str, value: object, accepted: str = "a positive integer or null") -> int | None:
    """Read a positive integer, or None when the value is unset."""
    if is_null(value):
        return None
    number = whole_number(value)
    if number is None or number < 1:
        raise bad_value(key, value, accepted)
    return number


def size(key: str, value: object, accepted: str) -> int:
    """Read a number of bytes, such as 20GB or 1.5 GiB. pydantic alone would stop at a comma or a second word."""
    text = f"{value:.0f}" if isinstance(value, float) else str(value).strip()
    with suppress(ValidationError, OverflowError):
        number = re.fullmatch(r"[0-9]*\.?[0-9]+\s*[A-Za-z]*", text) and TypeAdapter(ByteSize).validate_python(text)
        if number and number >= _FEWEST_BYTES:
            return int(number)
    raise bad_value(key, value, accepted)


def choice(key: str, value: object, options: Sequence[str]) -> str:
    """Read one of `options`. The first is the default."""
    text = word(value)
    if text is not None and text in options:
        return text
    if is_null(value):
        return options[0]
    raise bad_value(key, value, ", ".join(options))


def block(key: str, value: object) -> Mapping[str, Any]:
    if is_null(value):
        return {}
    if not isinstance(value, Mapping):
        raise bad_value(key, value, "a block of `key: value` lines")
    return value


class Keys:
    """A host's config, with typed look-ups whose errors name the key."""

    def __init__(self, config: Mapping[str, Any], prefix: str = "") -> None:
        self._config, self._prefix = config, prefix

    def _value(self, key: str) -> Any:
        """Axolotl's validation turns some values into enums, whose `str` is not what the file says."""
        value = self._config.get(key)
        return value.value if isinstance(value, Enum) else value

    def given(self, key: str) -> bool:
        return not is_null(self._value(key))

    def text(self, key: str) -> str | None:
        return str(self._value(key)).strip() if self.given(key) else None

    def words(self, key: str) -> tuple[str, ...]:
        """The names in a list, or in a string that holds several."""
        return tuple(re.findall(r"\w+", self.text(key) or ""))

    def flag(self, key: str, default: bool = False) -> bool:
        return flag(self._prefix + key, self._value(key), default)

    def first_set(self, *keys: str) -> str | None:
        """Name the first of these flags that is on."""
        return next((f"`{self._prefix}{key}`" for key in keys if self.flag(key)), None)

    def first_positive(self, *keys: str) -> str | None:
        """Name the first of these numbers that is set and is not 0."""
        return next((f"`{self._prefix}{key}`" for key in keys if (self.text(key) or "").strip("0.")), None)

    def count(self, key: str) -> int | None:
        return count(self._prefix + key, self._value(key))

    def choice(self, key: str, options: Sequence[str]) -> str:
        return choice(self._prefix + key, self._value(key), options)

    def block(self, key: str) -> "Keys":
        return Keys(block(self._prefix + key, self._value(key)), f"{self._prefix}{key}.")
