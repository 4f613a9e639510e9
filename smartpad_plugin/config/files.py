"""Loads a host's YAML or JSON config file."""

import json
from pathlib import Path
from typing import Any

import yaml

from ..errors import ConfigError

_LARGEST_FILE = 10 * 1024 * 1024


def load_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from None
    if len(content) > _LARGEST_FILE:
        raise ConfigError(f"{path} is over 10 MB. Pass the training config, not the data.")
    config = _parse(content, path)
    if not isinstance(config, dict):
        raise ConfigError(f"{path} holds no `key: value` lines. Pass a LLaMA-Factory or Axolotl config.")
    return config


def _parse(content: bytes, path: Path) -> object:
    # Both parsers take bytes and find the encoding themselves. JSON may be indented with tabs; YAML may not.
    try:
        return json.loads(content) if path.suffix.lower() == ".json" else yaml.safe_load(content)
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno}: {error.msg}"
    except yaml.MarkedYAMLError as error:
        cause = f"line {error.problem_mark.line + 1}: {error.problem}" if error.problem_mark else str(error)
    except (yaml.reader.ReaderError, UnicodeDecodeError):
        cause = "it is not UTF-8 text; save it as UTF-8"
    except RecursionError:
        cause = "it is nested too deeply"
    except (yaml.YAMLError, ValueError) as error:
        cause = str(error)
    raise ConfigError(f"cannot parse {path}: {cause}.")
