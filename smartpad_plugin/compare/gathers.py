"""Makes ZeRO-3 repeatable on CPU ranks.

DeepSpeed 0.18 starts a gather for each of a module's weights, and waits for the last alone. NCCL ends them in order.
gloo does not, so a model is loaded with stray memory in some weights, and no two runs agree.
"""

from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

import torch

from ..patching import Method, wrap_method


def gathering_in_order() -> AbstractContextManager[None]:
    return wrap_method(import_module("deepspeed.comm"), "all_gather_into_tensor", _gather_and_wait)


def _gather_and_wait(gather: Method, *args: Any, **kwargs: Any) -> Any:
    if (work := gather(*args, **kwargs)) and torch.distributed.get_backend() == "gloo":
        work.wait()
    return work
