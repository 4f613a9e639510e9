"""Loads a host's YAML or JSON config file."""

import json
import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from ..errors import ConfigError

SUFFIXES = (".yaml", ".yml")
_MOST_VALUES = 200_000
_LARGEST_FILE = 10 * 1024 * 1024


def load_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise ConfigError(f"cannot read {str(path)!r}: no file can have that name.") from None
    if len(content) > _LARGEST_FILE:
        raise ConfigError(f"{path} is over 10 MB. Pass the training config, not the data.")
    config = _parse(content, str(path), is_json=path.suffix.lower() == ".json")
    if not isinstance(config, dict):
        raise ConfigError(f"{path} holds no `key: value` lines. Pass a LLaMA-Factory or Axolotl config.")
    return config


def names_a_file(word: str) -> bool:
    """Whether a word on the command line is a config, and not an override."""
    return os.path.exists(word) or ("=" not in word and word.lower().endswith((*SUFFIXES, ".json")))  # noqa: PTH110


def with_overrides(config: Mapping[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """Apply `key=value` words. A key may name one inside a block, as in `smartpad.strict=true`."""
    changed = dict(config)
    for word in overrides:
        key, equals, text = word.partition("=")
        if not (key and equals) or ":" in key:
            raise ConfigError(f"{reprlib.repr(word)} is no override. Write it as key=value.")
        *blocks, name = key.split(".")
        target = changed
        for block in blocks:
            target[block] = dict(target[block]) if isinstance(target.get(block), Mapping) else {}
            target = target[block]
        target[name] = parse_value(key, text)
    return changed


def parse_value(key: str, text: str) -> object:
    """Read a value from the command line, where it is written as YAML."""
    return _parse(text.encode(errors="surrogateescape"), f"the value of {key}", is_json=False)


def expand_home(name: str) -> Path:
    """`~` of a user who does not exist stays as it is, as in a shell."""
    try:
        return Path(name).expanduser()
    except (RuntimeError, ValueError):
        return Path(name)


class _Loader(yaml.SafeLoader):
    """PyYAML takes 1e-4 for text, and both hosts take it for a number."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """PyYAML's constructors trust a value to fit its tag, and fail in many ways where it does not."""
        try:
            value = super().construct_object(node, deep)
            if isinstance(value, int):
                str(value)  # Python refuses to print a huge one, which a message may have to.
            return value
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            given = reprlib.repr(node.value) if isinstance(node, yaml.ScalarNode) else "this block"
            problem = f"{given} is no valid {node.tag.rpartition(':')[2]}; fix it, or quote it without a tag"
            raise yaml.constructor.ConstructorError(problem=problem, problem_mark=node.start_mark) from None


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]{1,2}$"), "-+0123456789"
)


def _load_yaml(content: bytes) -> object:
    loader = _Loader(content)
    if (root := loader.get_single_node()) is None:
        return None
    _expanded_size(root, {})
    return loader.construct_document(root)


def _expanded_size(node: yaml.Node, sizes: dict[int, int]) -> int:
    """Aliases are counted before they are built, since a few lines of them can stand for gigabytes."""
    if id(node) not in sizes:
        sizes[id(node)] = _MOST_VALUES  # What a node that contains itself will find.
        if isinstance(node, yaml.ScalarNode):
            sizes[id(node)] = 1 + len(node.value) // 100
        else:
            children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            sizes[id(node)] = 1 + sum(_expanded_size(child, sizes) for child in children)
    if sizes[id(node)] > _MOST_VALUES:
        raise ValueError(f"with its aliases it expands to over {_MOST_VALUES:,} values (an alias bomb?)")
    return sizes[id(node)]


def _parse(content: bytes, origin: str, is_json: bool) -> object:
    # Both parsers take bytes and find the encoding themselves. JSON may be indented with tabs; YAML may not.
    try:
        return json.loads(content) if is_json else _load_yaml(content)
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno}: {error.msg}"
    except yaml.MarkedYAMLError as error:
        cause = f"line {error.problem_mark.line + 1}: {error.problem}" if error.problem_mark else str(error)
    except (yaml.reader.ReaderError, UnicodeDecodeError):
        cause = "it is not UTF-8 text; save it as UTF-8"
    except RecursionError:
        cause = "it is nested too deeply"
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        cause = str(error)
    raise ConfigError(f"cannot parse {origin}: {cause}.")
