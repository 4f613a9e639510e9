"""Runs jobs on gloo ranks over loopback. A host takes long to start, so one launch runs many jobs."""

import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from accelerate import DistributedType, PartialState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from smartpad_plugin import SmartPadError
from smartpad_plugin.compare.gathers import gathering_in_order

from .hosts import HOST
from .watch import Record

ROOT = Path(__file__).parents[1]
_FATAL_STARTS = "The fatal job starts."


def run_on_ranks(
    jobs: dict[Any, Any],
    folder: Path,
    launcher: str = "torchrun",
    fatal: Any = None,
    seconds: int = 1800,
    ranks: int = 2,
) -> dict[Any, Any]:
    """Return each job's record on each rank, or the message of the error that stopped it there.

    A job is anything that pickles and has a `run()` whose result pickles or is a Record. A `fatal` job runs last,
    and nothing catches its error. The result then has, under "fatal", the launcher's status and what was printed.
    The launcher is torchrun, deepspeed, accelerate, or accelerate:FILE for one of the files in configs/accelerate.
    """
    (folder / "jobs.pickle").write_bytes(pickle.dumps((jobs, fatal)))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, (ROOT, ROOT / "integrations")))
    log = folder / "ranks.log"
    with log.open("w") as output:
        command = [sys.executable, "-m", *_launch(launcher, port, ranks), "harness.ranks", str(folder)]
        process = subprocess.Popen(command, env=environment, cwd=folder, stdout=output, stderr=output)
        try:
            process.wait(timeout=seconds)
        finally:
            process.terminate()  # The launcher then ends its workers.
    _, reached, ending = log.read_text().partition(_FATAL_STARTS)
    if process.returncode and not reached:
        raise RuntimeError(f"The ranks failed; see {log}:\n{log.read_text()[-20_000:]}")
    results = [pickle.loads((folder / f"rank{rank}.pickle").read_bytes()) for rank in range(ranks)]
    by_job = {name: [result[name] for result in results] for name in jobs}
    return {**by_job, "fatal": (process.returncode, ending)} if fatal else by_job


def _launch(launcher: str, port: str, ranks: int) -> list[str]:
    address = ["--master_addr=127.0.0.1", f"--master_port={port}"]
    if launcher == "torchrun":
        return ["torch.distributed.run", f"--nproc_per_node={ranks}", *address, "-m"]
    if launcher == "deepspeed":
        return ["deepspeed.launcher.runner", f"--num_gpus={ranks}", *address, "--no_local_rank", "--module"]
    config = ROOT / "configs" / "accelerate" / (launcher.partition(":")[2] or "ddp.yaml")
    address = ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    return ["accelerate.commands.launch", f"--config_file={config}", f"--num_processes={ranks}", *address, "-m"]


@contextmanager
def _standing_in_for_cuda() -> Iterator[None]:
    """Axolotl takes several ranks to mean several GPUs. These are its only calls that are stood in for."""
    with ExitStack() as stack:
        if HOST == "axolotl":
            from axolotl.loaders.model import ModelLoader

            place = ModelLoader._set_device_map_config

            def place_on_cpu(loader: Any) -> None:
                place(loader)
                loader.model_kwargs.pop("device_map", None)

            stack.enter_context(mock.patch("axolotl.utils.trainer.check_cuda_p2p_ib_support", return_value=True))
            stack.enter_context(mock.patch.object(ModelLoader, "_set_device_map_config", place_on_cpu))
            # Its accelerate counts the ranks of DeepSpeed only on GPUs.
            on_cpus = "gloo", DistributedType.MULTI_CPU
            stack.enter_context(mock.patch.object(PartialState, "_prepare_backend", return_value=on_cpus))
        yield


def spare_deepspeed_build() -> None:
    """On a CPU, DeepSpeed would first spend minutes compiling a shared-memory transport."""
    if find_spec("deepspeed"):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def _forget_earlier_jobs() -> None:
    unset_hf_deepspeed_config()
    if HOST == "axolotl":  # It sets DeepSpeed up only in a process that has no distributed state yet.
        import_module("axolotl.utils.distributed").distributed_state = None


def _work(folder: Path) -> None:
    spare_deepspeed_build()
    results: dict[Any, Any] = {}
    torch.distributed.init_process_group("gloo")
    import_module("deepspeed").init_distributed("gloo")  # accelerate does this only where it starts the group itself.
    # The hosts end the process group after a job, and the next job needs it.
    with mock.patch("torch.distributed.destroy_process_group"), _standing_in_for_cuda(), gathering_in_order():
        jobs, fatal = pickle.loads((folder / "jobs.pickle").read_bytes())
        for name, job in jobs.items():
            _forget_earlier_jobs()
            try:
                result = job.run()
                results[name] = result.detached() if isinstance(result, Record) else result
            except SmartPadError as error:
                results[name] = str(error)
            torch.distributed.barrier()
        (folder / f"rank{torch.distributed.get_rank()}.pickle").write_bytes(pickle.dumps(results))
        if fatal:
            torch.distributed.barrier()
            print(_FATAL_STARTS, flush=True)
            _forget_earlier_jobs()
            fatal.run()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
