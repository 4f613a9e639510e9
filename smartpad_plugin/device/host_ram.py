"""Tells how much of the host's RAM this process may still pin."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By a group's controllers, which are empty in version 2: its limit, its use, and its entry for cached files.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
# The rest is for data loaders and for saving.
_SHARE = 0.8


def pinnable_bytes() -> int:
    """The ranks of a node share what is free, and a container's limit counts."""
    free = min([psutil.virtual_memory().available, *_left_in_cgroups()])
    return int(_SHARE * max(free, 0) / int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _left_in_cgroups() -> Iterator[int]:
    """For this process's group and each above it that has a limit."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers not in _FILES:
            continue
        limit, used, droppable = _FILES[controllers]
        for group in (Path(name), *Path(name).parents):
            folder = CGROUPS / controllers / group.relative_to("/")
            with suppress(OSError, ValueError):  # A container sees only its own group, and `max` is no limit.
                statistics = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                yield left + int(statistics.get(droppable, 0))
