"""One simulated CUDA device with real values, on a machine that has none. `python -m harness.gpu MODULE` runs on it.

Only CUDA's runtime is replaced. All above it is torch's own: the device checks, the caching allocator, autocast, SDPA's
choice of a kernel, and autograd's thread for the device. docs/support.md says what it cannot show.
"""

import os
import sys

from . import runtime


def start() -> None:
    """For the rest of the process."""
    if "torch" in sys.modules:
        raise RuntimeError("The simulated GPU has to start before torch is imported.")
    runtime.load()
    # No Triton in place of ATen's kernels, no cache of compiled ones, and no segments that only a driver can map.
    os.environ.update(TORCH_DISABLE_NATIVE_JIT="1", USE_PYTORCH_KERNEL_CACHE="0", CUDA_VISIBLE_DEVICES="0")
    os.environ.update(dict.fromkeys(("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"), "expandable_segments:False"))

    from . import operators, without_triton

    operators.install()
    without_triton.install()
