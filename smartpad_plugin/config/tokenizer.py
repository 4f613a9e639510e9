"""Reads a tokenizer's special tokens from its files, without transformers and without running its code."""

import json
from collections.abc import Mapping
from typing import Any

from .hub import Hub


def read_special_tokens(source: str | None, hub: Hub) -> dict[str, str]:
    """Maps `pad_token`, `eos_token` and `unk_token` to those that the files name."""
    found = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, value in _read(source, hub, name).items():
            token = value.get("content") if isinstance(value, Mapping) else value
            if key in ("pad_token", "eos_token", "unk_token") and isinstance(token, str):
                found[key] = token
    return found


def read_vocabulary(source: str | None, hub: Hub) -> dict[str, int] | None:
    content = _read(source, hub, "tokenizer.json")
    try:
        tokens = content["model"]["vocab"]
        own = tokens if isinstance(tokens, dict) else {token: index for index, (token, _) in enumerate(tokens)}
        return {**own, **{token["content"]: token["id"] for token in content.get("added_tokens", ())}}
    except (KeyError, TypeError, ValueError):
        return None


def _read(source: str | None, hub: Hub, name: str) -> Mapping[str, Any]:
    try:
        content = json.loads(hub.file(source, name).read_bytes()) if source else {}
    except Exception:  # The Hub client raises many types. The run itself will ask the real tokenizer.
        return {}
    return content if isinstance(content, dict) else {}
