"""The versions of what smartpad runs on, and the newest that its tests have met."""

import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from packaging.version import Version

NEWEST_TESTED = {
    "llamafactory": "0.9.5",
    "axolotl": "0.21",
    "transformers": "5.27",
    "accelerate": "1.15",
    "peft": "0.21",
    "trl": "1.20",
    "torch": "2.14",
    "deepspeed": "0.19",
    "torchao": "0.18",
}
"""Each stands for all releases that begin with it."""


def versions() -> dict[str, str]:
    found = {"python": sys.version.split()[0]}
    for name in ("smartpad", *NEWEST_TESTED):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def untested(installed: dict[str, str]) -> str | None:
    """One line on those that are newer than any tested, or None."""
    tested = {name: Version(NEWEST_TESTED[name]).release for name in NEWEST_TESTED if name in installed}
    newer = [name for name, release in tested.items() if Version(installed[name]).release[: len(release)] > release]
    if not newer:
        return None
    named = ", ".join(f"{name} {installed[name]} (tested up to {NEWEST_TESTED[name]})" for name in newer)
    return (
        f"this is newer than what it was tested with: {named}. `smartpad compare` checks that your run keeps its loss."
    )
