"""The built-in answer to `smartpad_report`: writes smartpad_report.json."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..hookspecs import hookimpl

SCHEMA_VERSION = 1
FILE_NAME = "smartpad_report.json"


@hookimpl
def smartpad_report(report: Mapping[str, Any], output_dir: Path) -> None:
    write_atomically(output_dir / FILE_NAME, json.dumps(report, indent=2) + "\n")


def write_atomically(path: Path, text: str) -> None:
    """A reader finds the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
