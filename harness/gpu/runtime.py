"""Builds and loads the stand-in for CUDA's runtime, whose source is in `cuda`. It needs no torch."""

import ctypes
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from math import inf
from pathlib import Path

from smartpad_plugin.patching import patch_attr

OnSync = ctypes.CFUNCTYPE(None)
# NVIDIA's runtime wheel has the types, and Triton's has the headers that those include.
_HEADERS = ("nvidia/cu13/include", "triton/backends/nvidia/include")


class State(ctypes.Structure):
    """As in cuda/state.h. Sizes are in bytes, times in seconds, and rates in bytes for each second."""

    _fields_ = (
        ("capacity", ctypes.c_size_t),
        ("used", ctypes.c_size_t),  # What torch's allocator has reserved.
        ("most_used", ctypes.c_size_t),
        ("host_ram", ctypes.c_size_t),  # The most that can be pinned.
        ("pinned", ctypes.c_size_t),
        ("most_pinned", ctypes.c_size_t),
        ("frees", ctypes.c_size_t),  # The calls of cudaFree, each of which waits for the device.
        ("capability", ctypes.c_int),
        ("without_values", ctypes.c_int),
        ("host_time", ctypes.c_double),  # Only a `Clock` and waiting move it on.
        ("pinned_rate", ctypes.c_double),
        ("pageable_rate", ctypes.c_double),
        ("on_sync", OnSync),
    )


def missing_platform() -> str | None:
    if sys.platform != "linux":
        return f"Linux, and this is {sys.platform}"
    if not (_packages() / "torch" / "lib" / "libtorch_cuda.so").exists():
        return "torch's CUDA build, and this is a CPU build"
    return None


def missing() -> str | None:
    """What this machine lacks to build it, or None."""
    return missing_platform() or (None if shutil.which("gcc") else "gcc, which is not installed")


@cache
def load() -> ctypes.CDLL:
    sources = sorted(Path(__file__).with_name("cuda").glob("*.c"))
    headers = [f"-I{_packages() / folder}" for folder in _HEADERS]
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/runtime.so"
        options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", built]
        subprocess.run(["gcc", *options, *headers, *sources, "-lm"], check=True)
        library = ctypes.CDLL(built, ctypes.RTLD_GLOBAL)
    library.sim_run_kernel.argtypes = ctypes.c_void_p, ctypes.c_double
    library.sim_device_time.restype = ctypes.c_double
    fresh = State.in_dll(library, "sim")
    fresh.capacity, fresh.host_ram, fresh.capability = 8 << 30, 128 << 30, 80
    fresh.pinned_rate = fresh.pageable_rate = inf
    return library


@cache
def state() -> State:
    return State.in_dll(load(), "sim")


@contextmanager
def device(**fields: int) -> Iterator[State]:
    """Set fields of the state, such as `capacity` or `capability`, for the length of the block."""
    try:
        with patch_attr(state(), **fields):
            _refresh_properties()
            yield state()
    finally:
        _refresh_properties()


def _refresh_properties() -> None:
    """torch asks for the device's properties only once, so they are written over in its cache."""
    library = ctypes.CDLL(str(_packages() / "torch" / "lib" / "libtorch_cuda.so"))
    cached = library["_ZN2at4cuda26getCurrentDevicePropertiesEv"]  # at::cuda::getCurrentDeviceProperties()
    cached.restype = ctypes.c_void_p
    load().cudaGetDeviceProperties(ctypes.c_void_p(cached()), 0)


def _packages() -> Path:
    spec = find_spec("torch")
    assert spec and spec.origin, "torch is not installed"
    return Path(spec.origin).parents[1]
