"""Runs a task of `worker` in a process of its own, and leaves no process behind."""

import json
import os
import pickle
import re
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, Popen
from typing import Any

import psutil

from ..errors import SmartPadError

OnProgress = Callable[[int, int], None]

_OFFLINE = {
    "DO_NOT_TRACK": "1",
    "AXOLOTL_DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "PYTHONUNBUFFERED": "1",
}
_MOST_LOG_BYTES = 1 << 20
# The hosts show their progress through tqdm.
_PROGRESS = re.compile(rb"\| *(\d+)/(\d+) \[")


class HostStopped(SmartPadError):
    def __init__(self, message: str, log: str) -> None:
        super().__init__(message)
        self.log = log
        """The end of what the host has printed."""


def run_task(
    task: Mapping[str, Any], folder: Path, variables: Mapping[str, str], on_progress: OnProgress, ranks: int = 0
) -> Any:
    """Return the task's result. With `ranks`, start that many under torchrun."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "task.pickle").write_bytes(pickle.dumps(task))
    command = [sys.executable, *_launcher(ranks), "-m", "smartpad_plugin.cli.worker", str(folder)]
    tail = b""
    with _process(command, {**os.environ, **_OFFLINE, **variables}) as process:
        while process.stdout and (output := os.read(process.stdout.fileno(), 1 << 16)):
            tail = (tail + output)[-_MOST_LOG_BYTES:]
            for done, total in _PROGRESS.findall(output)[-1:]:
                on_progress(int(done), int(total))
    if (folder / "result.json").exists():
        return json.loads((folder / "result.json").read_text(encoding="utf-8"))
    log = tail.decode(errors="replace")
    if (folder / "error.txt").exists():
        cause = (folder / "error.txt").read_text(encoding="utf-8")
    else:
        last = [line[-2000:] for line in log.strip().splitlines()[-1:]]
        cause = f"it ended with status {process.returncode}, perhaps for lack of memory. Its last line: {last}"
    raise HostStopped(f"{task['host']} stopped: {cause}", log)


def _launcher(ranks: int) -> list[str]:
    if not ranks:
        return []
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    master = "--master_addr=127.0.0.1", f"--master_port={port}"
    return ["-m", "torch.distributed.run", f"--nproc_per_node={ranks}", *master]


@contextmanager
def _process(command: list[str], environment: Mapping[str, str]) -> Iterator[Popen[bytes]]:
    names = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    fatal = [name for name in names if signal.getsignal(name) is not signal.SIG_IGN]  # nohup ignores SIGHUP.
    before = {name: signal.signal(name, signal.default_int_handler) for name in fatal}
    # In a session of its own the host never sees Ctrl-C, on which it would start to save the model.
    process = Popen(command, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, start_new_session=True)
    try:
        yield process
    finally:
        before[signal.SIGINT] = signal.signal(signal.SIGINT, signal.SIG_IGN)
        _end(process)
        for name, handler in before.items():
            signal.signal(name, handler)


def _end(process: Popen[bytes]) -> None:
    family = psutil.Process(process.pid).children(recursive=True)  # torchrun's workers leave the group.
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.communicate()
