"""smartpad's own settings: `pad_to_multiple_of` and the `smartpad` block."""

import os
import reprlib
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from ..errors import ConfigError, bad_value
from . import values

MULTIPLE_KEY = "pad_to_multiple_of"
BLOCK_KEY = "smartpad"
OUR_KEYS = (MULTIPLE_KEY, BLOCK_KEY)
LARGEST_MULTIPLE = 1 << 20
UNCUT = 1 << 30
"""The length limit to give a host whose samples are wanted whole."""

Batching = Literal["auto", "flatten", "regroup", "host", "group_by_length"]
PackingStrategy = Literal["bfd", "bfd_split", "wrapped"]
PaddingSide = Literal["auto", "left", "right"]


class Settings(BaseModel):
    """Validated settings. docs/settings.md describes each."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    pad_to_multiple_of: int | Literal["auto"] = "auto"
    enabled: bool = True
    head_alignment: bool = True
    strict: bool = False
    batching: Batching = "auto"
    length_buckets: int | None = None
    packing: bool = False
    packing_strategy: PackingStrategy = "bfd"
    eval_packing: bool | None = None
    pad_token: str = "auto"
    padding_side: PaddingSide = "auto"
    tokens_per_pass: int | Literal["auto"] | None = "auto"
    skip_unlabelled: bool | Literal["auto"] = "auto"
    share_prefixes: bool | Literal["auto"] = "auto"

    @property
    def packs_evaluation(self) -> bool:
        return self.packing if self.eval_packing is None else self.eval_packing

    @property
    def splits_samples(self) -> bool:
        return self.packing and self.packing_strategy != "bfd"

    @field_validator("pad_to_multiple_of", mode="before")
    @classmethod
    def _read_multiple(cls, value: object) -> int | str:
        return read_multiple(value)

    @field_validator("enabled", "head_alignment", "strict", "packing", "eval_packing", mode="before")
    @classmethod
    def _read_flag(cls, value: object, info: ValidationInfo) -> bool | None:
        name = str(info.field_name)
        return values.flag(f"{BLOCK_KEY}.{name}", value, cls.model_fields[name].default)

    @field_validator("batching", "packing_strategy", "padding_side", mode="before")
    @classmethod
    def _read_choice(cls, value: object, info: ValidationInfo) -> str:
        name = str(info.field_name)
        return values.choice(f"{BLOCK_KEY}.{name}", value, get_args(cls.model_fields[name].annotation))

    @field_validator("tokens_per_pass", mode="before")
    @classmethod
    def _read_budget(cls, value: object) -> int | str | None:
        if values.word(value) == "auto":
            return "auto"
        accepted = "auto, a positive integer, or null for as many passes as the host has micro-batches"
        return values.count(f"{BLOCK_KEY}.tokens_per_pass", value, accepted)

    @field_validator("skip_unlabelled", "share_prefixes", mode="before")
    @classmethod
    def _read_flag_or_auto(cls, value: object, info: ValidationInfo) -> bool | str:
        if values.is_null(value) or values.word(value) == "auto":
            return "auto"
        return values.flag(f"{BLOCK_KEY}.{info.field_name}", value, accepted="auto, true or false")

    @field_validator("length_buckets", mode="before")
    @classmethod
    def _read_buckets(cls, value: object) -> int | None:
        return values.count(f"{BLOCK_KEY}.length_buckets", value)

    @field_validator("pad_token", mode="before")
    @classmethod
    def _read_pad_token(cls, value: object) -> str:
        return read_pad_token(value)


BLOCK_KEYS = tuple(name for name in Settings.model_fields if name != MULTIPLE_KEY)


def read_multiple(value: object) -> int | Literal["auto"]:
    """Read `pad_to_multiple_of`. No rounding is a multiple of 1."""
    if values.is_null(value):
        return 1
    if values.word(value) == "auto":
        return "auto"
    number = values.whole_number(value)
    if number is None or not 1 <= number <= LARGEST_MULTIPLE:
        raise bad_value(
            MULTIPLE_KEY, value, f"auto, an integer from 1 to {LARGEST_MULTIPLE:,}, or null for no rounding"
        )
    return number


def read_pad_token(value: object) -> str:
    if values.is_null(value):
        return "auto"
    if not isinstance(value, str) or not value:
        raise bad_value(f"{BLOCK_KEY}.pad_token", value, "auto, eos, unk, or a token of the vocabulary in quotes")
    return value.strip().lower() if values.word(value) in ("auto", "eos", "unk") else value


def is_configured(config: Mapping[str, Any]) -> bool:
    return any(key in config for key in OUR_KEYS)


def disabled_by_environment() -> bool:
    return values.flag("SMARTPAD_DISABLE", os.environ.get("SMARTPAD_DISABLE") or None)


def read_settings(config: Mapping[str, Any]) -> Settings:
    """Read smartpad's keys from a host's config, or raise one ConfigError that names the key at fault."""
    if disabled_by_environment():
        return Settings(enabled=False)
    given = {}
    for key, value in values.block(BLOCK_KEY, config.get(BLOCK_KEY)).items():
        if key not in BLOCK_KEYS:
            raise _unknown_key(key)
        given[key] = value
    if MULTIPLE_KEY in config:
        given[MULTIPLE_KEY] = config[MULTIPLE_KEY]
    try:
        return Settings(**given)
    except ValidationError as error:
        raise error.errors()[0]["ctx"]["error"] from None


def _unknown_key(key: object) -> ConfigError:
    nearest = get_close_matches(str(key).lower(), (*BLOCK_KEYS, MULTIPLE_KEY), n=1)
    if nearest == [MULTIPLE_KEY]:
        hint = f" `{MULTIPLE_KEY}` belongs at the top level, beside the block."
    else:
        hint = f" Did you mean `{nearest[0]}`?" if nearest else ""
    return ConfigError(
        f"unknown key {reprlib.repr(key)} in the `{BLOCK_KEY}` block.{hint} Accepted: {', '.join(BLOCK_KEYS)}."
    )
