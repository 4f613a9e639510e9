"""Runs each CUDA operator twice: torch's CUDA code runs dry, and the CPU then writes the values."""

import threading
import time
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from . import runtime, syncs
from .values import Arguments, OnCpu, is_large_float, tensors_in, write_zeros

Observer = Callable[[str, Arguments, list[Tensor], list[Tensor]], None]
"""Is called after each operator with its name, its arguments, the tensors among them, and those of its result."""

observers: list[Observer] = []
own_seconds = 0.0
"""The CPU time that simulating has taken."""

# They launch nothing themselves.
_LEFT_ALONE = (
    "empty",
    "resize_",
    "set_",
    "is_set_to",
    "record_stream",
    "_local_scalar_dense",
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_scaled_dot_product_",
)
# They have no CUDA kernel of their own, but choose one that a CPU lacks or that is not an operator.
_COMPOSITE = ("copy_", "convolution", "convolution_backward")
# They read back what their kernels wrote, which is a sync and rules out a dry run.
_READ_BACK = frozenset(
    {"nonzero", "masked_select", "bincount", "equal", "repeat_interleave"}
    | {"_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"}
)
_STAGED_AT_ONCE = 64 << 10


class _Thread(threading.local):
    is_dry = False


_thread = _Thread()


@cache
def install() -> torch.library.Library:
    """The kernels last as long as the library that holds them."""
    runtime.state().on_sync = runtime.OnSync(syncs.note)
    torch.backends.cudnn.enabled = False  # Convolutions then take torch's own kernels, whose code can run dry.
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # That a kernel is replaced.
        for qualified in torch._C._dispatch_get_all_op_names():
            namespace, _, overloaded = qualified.partition("::")
            name, _, overload = overloaded.partition(".")
            if namespace != "aten" or name.startswith(_LEFT_ALONE):
                continue
            if torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA") or name in _COMPOSITE:
                operator = getattr(getattr(torch.ops.aten, name), overload or "default")
                if not operator.is_view:
                    library.impl(operator, _Kernel(operator).call, "CUDA", with_keyset=True, allow_override=True)
    return library


class _Kernel:
    def __init__(self, operator: OpOverload) -> None:
        self._name, schema = operator._opname, operator._schema.arguments
        self._names = [argument.name for argument in schema]
        self._tensors = [argument.name for argument in schema if str(argument.type) == "Tensor"]
        self._cuda_code, self._on_cpu = torch.library.get_kernel(operator, "CUDA"), OnCpu(operator)
        # That power would pass on a number as a CUDA tensor, which a kernel in Python cannot take.
        self._runs_dry = self._name not in _READ_BACK and operator is not torch.ops.aten.pow.Scalar
        self._state, self._set_dry = runtime.state(), runtime.load().sim_set_dry

    def call(self, keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        global own_seconds
        start = time.thread_time()
        given = dict(zip(self._names, args, strict=False), **kwargs)
        numbers = [name for name in self._tensors if isinstance(given[name], int | float)]
        if _thread.is_dry:  # Within another operator, which will write the values.
            return self._run_dry(keys, given, numbers) if self._runs_dry else self._read_back(given)
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
            result = self._simulate(keys, given, numbers)
        own_seconds += time.thread_time() - start
        return result

    def _simulate(self, keys: torch.DispatchKeySet, given: Arguments, numbers: list[str]) -> Any:
        result = self._run_dry(keys, given, numbers) if self._runs_dry else self._read_back(given)
        inputs, results = tensors_in(given.values()), tensors_in([result])
        if self._name == "copy_" and _stalls(**given):
            syncs.note()
        for observe in observers:
            observe(self._name, given, inputs, results or tensors_in(given[name] for name in self._on_cpu.written))
        if self._runs_dry and self._state.without_values and any(map(is_large_float, inputs + results)):
            write_zeros(self._name, results)
        elif self._runs_dry:
            self._on_cpu.write(given, numbers, result)
        return result

    def _run_dry(self, keys: torch.DispatchKeySet, given: Arguments, numbers: list[str]) -> Any:
        """It checks the arguments, allocates and syncs, but its kernels do nothing."""
        if numbers:
            tensor = next(given[name] for name in self._tensors if name not in numbers)
            types = {name: torch.result_type(tensor, given[name]) for name in numbers}
            given = given | {name: torch.ones((), dtype=dtype, device="cpu") for name, dtype in types.items()}
        if _thread.is_dry:
            return self._cuda_code.call_boxed(keys, **given)
        _thread.is_dry = True
        self._set_dry(True)
        try:
            return self._cuda_code.call_boxed(keys, **given)
        finally:
            _thread.is_dry = False
            self._set_dry(False)

    def _read_back(self, given: Arguments) -> Any:
        if self._name in _READ_BACK and given.get("output_size") is None:
            torch.cuda.current_stream().synchronize()
        if self._state.without_values and self._name == "equal" and is_large_float(given["self"]):
            return True
        return self._on_cpu.run(given)


def _stalls(self: Tensor, src: Tensor, non_blocking: bool = False) -> bool:
    """Whether the host waits for a copy although it is asynchronous, as in cuda/streams.c."""
    if not non_blocking or self.is_cuda == src.is_cuda:
        return False
    return not src.is_pinned() and src.nbytes > _STAGED_AT_ONCE if src.is_cpu else not self.is_pinned()
