"""Hands the boundaries of a flat row to the kernels of recurrent layers, which then need no padded rows.

causal-conv1d and mamba-ssm take `seq_idx`, and fla takes `cu_seqlens`. transformers' own code accepts both and ignores
them, so only the probe can tell whether they act.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import nn

from ..device.copies import to_device
from ..patching import wrap_method

# transformers 5.6 keeps a mixer's kernels as attributes, and hands them none of the mixer's arguments.
_KERNELS = {"causal_conv1d_fn": "seq_idx", "chunk_gated_delta_rule": "cu_seqlens"}


def has_state_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and any(map(find_spec, ("fla", "causal_conv1d", "mamba_ssm")))


@contextmanager
def with_boundaries(mixers: Sequence[nn.Module], lengths: Sequence[int]) -> Iterator[None]:
    """`lengths` are those of the sequences in the one row that the mixers get."""

    @cache
    def on(device: torch.device) -> dict[str, torch.Tensor]:
        numbers = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
        bounds = to_device(np.cumsum([0, *lengths], dtype=np.int32), device)
        return {"seq_idx": to_device(numbers[None], device), "cu_seq_lens_q": bounds, "cu_seqlens": bounds}

    def give(names: Sequence[str], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        device = next(argument for argument in (*args, *kwargs.values()) if torch.is_tensor(argument)).device
        return function(*args, **{**kwargs, **{name: on(device)[name] for name in names}})

    with ExitStack() as stack:
        for mixer in mixers:
            stack.enter_context(wrap_method(mixer, "forward", partial(give, _taken_by(type(mixer)))))
            for kernel, name in _KERNELS.items():
                if vars(mixer).get(kernel):
                    stack.enter_context(wrap_method(mixer, kernel, partial(give, [name])))
        yield


def _taken_by(mixer: type[nn.Module]) -> list[str]:
    signature = inspect.signature(mixer.forward)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    return [name for name in ("seq_idx", "cu_seq_lens_q") if takes_any or name in signature.parameters]
