"""smartpad's own settings: `pad_to_multiple_of` and the `smartpad` block."""

import os
import reprlib
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, ValidationInfo, field_validator

from ..errors import ConfigError, bad_value
from . import values

MULTIPLE_KEY = "pad_to_multiple_of"
BLOCK_KEY = "smartpad"
OUR_KEYS = (MULTIPLE_KEY, BLOCK_KEY)
LARGEST_MULTIPLE = 1 << 20
UNCUT = 1 << 30
"""The length limit to give a host whose samples are wanted whole."""

Batching = Literal["auto", "flatten", "regroup", "host", "group_by_length", "group_by_prefix"]
PackingStrategy = Literal["bfd", "bfd_split", "wrapped"]
PaddingSide = Literal["auto", "left", "right"]


def read_multiple(value: object) -> int | Literal["auto"]:
    """Read `pad_to_multiple_of`. No rounding is a multiple of 1."""
    if values.is_null(value):
        return 1
    if values.word(value) == "auto":
        return "auto"
    number = values.whole_number(value)
    if number is None or not 1 <= number <= LARGEST_MULTIPLE:
        accepted = f"auto, an integer from 1 to {LARGEST_MULTIPLE:,}, or null for no rounding"
        raise bad_value(MULTIPLE_KEY, value, accepted)
    return number


def read_pad_token(value: object) -> str:
    if values.is_null(value):
        return "auto"
    if not isinstance(value, str) or not value:
        raise bad_value(f"{BLOCK_KEY}.pad_token", value, "auto, eos, unk, or a token of the vocabulary in quotes")
    return value.strip().lower() if values.word(value) in ("auto", "eos", "unk") else value


def _read_budget(value: object) -> int | str | None:
    accepted = "auto, a positive integer, or null for as many passes as the host has micro-batches"
    return "auto" if values.word(value) == "auto" else values.count(f"{BLOCK_KEY}.tokens_per_pass", value, accepted)


def _read_limit(value: object) -> int | str:
    if values.is_null(value) or values.word(value) == "auto":
        return "auto"
    return values.size(f"{BLOCK_KEY}.memory_limit", value, "auto, a size such as 20GB or 20GiB, or a number of bytes")


def _read_packages(value: object) -> tuple[str, ...]:
    """A string may hold several, as LLaMA-Factory's own lists do."""
    listed = [] if values.is_null(value) else value.strip("[] ").split(",") if isinstance(value, str) else value
    if isinstance(listed, list | tuple) and all(isinstance(name, str) for name in listed):
        names = tuple(filter(None, (name.strip("'\" ") for name in listed)))
        if all(part.isidentifier() for name in names for part in name.split(".")):
            return names
    accepted = "a list of packages by the names that `import` takes, such as [my_tracker, __main__]"
    raise bad_value(f"{BLOCK_KEY}.read_only_hooks", value, accepted)


class Settings(BaseModel):
    """Validated settings. docs/settings.md describes each."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    pad_to_multiple_of: Annotated[int | Literal["auto"], BeforeValidator(read_multiple)] = "auto"
    enabled: bool = True
    head_alignment: bool = True
    strict: bool = False
    batching: Batching = "auto"
    length_buckets: Annotated[int | None, BeforeValidator(lambda n: values.count("smartpad.length_buckets", n))] = None
    packing: bool = False
    packing_strategy: PackingStrategy = "bfd"
    eval_packing: bool | None = None
    pad_token: Annotated[str, BeforeValidator(read_pad_token)] = "auto"
    padding_side: PaddingSide = "auto"
    tokens_per_pass: Annotated[int | Literal["auto"] | None, BeforeValidator(_read_budget)] = "auto"
    skip_unlabelled: bool | Literal["auto"] = "auto"
    share_prefixes: bool | Literal["auto"] = "auto"
    checkpointing: Literal["auto", "host"] = "auto"
    memory_limit: Annotated[int | Literal["auto"], BeforeValidator(_read_limit)] = "auto"
    read_only_hooks: Annotated[tuple[str, ...], BeforeValidator(_read_packages)] = ()
    fused_ops: Literal["auto", False] = "auto"

    @property
    def layout(self) -> Literal["auto", "flatten", "regroup", "host", "group_by_length"]:
        """Grouping by prefix chooses a step's samples, and leaves their layout open."""
        return "auto" if self.batching == "group_by_prefix" else self.batching

    @property
    def other_samples(self) -> str | None:
        """What gives the steps other samples than the host's, by its name in the report."""
        return "packing" if self.packing else self.batching if self.batching.startswith("group_by") else None

    @property
    def packs_evaluation(self) -> bool:
        return self.packing if self.eval_packing is None else self.eval_packing

    @property
    def splits_samples(self) -> bool:
        return self.packing and self.packing_strategy != "bfd"

    @field_validator("enabled", "head_alignment", "strict", "packing", "eval_packing", mode="before")
    @classmethod
    def _read_flag(cls, value: object, info: ValidationInfo) -> bool | None:
        name = str(info.field_name)
        return values.flag(f"{BLOCK_KEY}.{name}", value, cls.model_fields[name].default)

    @field_validator("batching", "packing_strategy", "padding_side", "checkpointing", mode="before")
    @classmethod
    def _read_choice(cls, value: object, info: ValidationInfo) -> str:
        name = str(info.field_name)
        return values.choice(f"{BLOCK_KEY}.{name}", value, get_args(cls.model_fields[name].annotation))

    @field_validator("skip_unlabelled", "share_prefixes", mode="before")
    @classmethod
    def _read_flag_or_auto(cls, value: object, info: ValidationInfo) -> bool | str:
        if values.is_null(value) or values.word(value) == "auto":
            return "auto"
        return values.flag(f"{BLOCK_KEY}.{info.field_name}", value, accepted="auto, true or false")

    @field_validator("fused_ops", mode="before")
    @classmethod
    def _read_auto_or_false(cls, value: object) -> bool | str:
        """smartpad fuses only what it has checked, so true asks for no more than auto."""
        if values.is_null(value) or values.word(value) == "auto":
            return "auto"
        return values.flag(f"{BLOCK_KEY}.fused_ops", value, accepted="auto or false") and "auto"


BLOCK_KEYS = tuple(name for name in Settings.model_fields if name != MULTIPLE_KEY)


def is_configured(config: Mapping[str, Any]) -> bool:
    return any(key in config for key in OUR_KEYS)


def disabled_by_environment() -> bool:
    return values.flag("SMARTPAD_DISABLE", os.environ.get("SMARTPAD_DISABLE") or None)


def read_settings(config: Mapping[str, Any]) -> Settings:
    """Read smartpad's keys from a host's config, or raise one ConfigError that names the key at fault."""
    if disabled_by_environment():
        return Settings(enabled=False)
    given = dict(values.block(BLOCK_KEY, config.get(BLOCK_KEY)))
    if unknown := [key for key in given if key not in BLOCK_KEYS]:
        raise _unknown_key(unknown[0])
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
    accepted = ", ".join(BLOCK_KEYS)
    return ConfigError(f"unknown key {reprlib.repr(key)} in the `{BLOCK_KEY}` block.{hint} Accepted: {accepted}.")
