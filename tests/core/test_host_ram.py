"""How much RAM may be pinned. Files stand in for the kernel's, in the formats of its documentation."""

from types import SimpleNamespace

import psutil
import pytest

from smartpad_plugin.device import host_ram

GB = 10**9
VERSION_2 = {"memory.max": 20 * GB, "memory.current": 15 * GB, "memory.stat": f"anon 1\ninactive_file {5 * GB}\n"}
VERSION_1 = {"memory.limit_in_bytes": 20 * GB, "memory.usage_in_bytes": 10 * GB, "memory.stat": "rss 1\n"}


@pytest.mark.parametrize(
    ("own", "folder", "files", "free"),
    [
        ("0::/\n", "", VERSION_2, 10),
        ("0::/slurm/job/step\n", "slurm/job", VERSION_2, 10),
        ("0::/\n", "", VERSION_2 | {"memory.max": "max"}, 100),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n", "memory", VERSION_1, 10),
        (None, "", {}, 100),
    ],
    ids=["a container", "a group above", "no limit", "version 1", "no groups"],
)
@pytest.mark.parametrize("ranks", [1, 8])
def test_the_ranks_share_what_the_machine_and_the_container_leave(
    tmp_path, monkeypatch, own, folder, files, free, ranks
):
    (tmp_path / "sys" / folder).mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "sys" / folder / name).write_text(f"{text}".rstrip() + "\n")
    if own:
        (tmp_path / "own").write_text(own)
    monkeypatch.setattr(host_ram, "CGROUPS", tmp_path / "sys")
    monkeypatch.setattr(host_ram, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert host_ram.pinnable_bytes() == 0.8 * free * GB / ranks
