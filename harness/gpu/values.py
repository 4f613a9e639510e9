"""Computes a CUDA operator's values on the CPU. As CUDA's kernels do, it works in float32 and rounds once."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from . import attention

Arguments = dict[str, Any]

_HALVES = (torch.float16, torch.bfloat16)
# Without values, floating-point tensors up to this size still have them: losses, norms and scales.
_SMALL = 1024
_TRUE_OF_ZEROS = ("eq", "le", "ge")


def _rms_norm_backward(grad_out: Tensor, input: Tensor, rstd: Tensor, weight: Tensor | None, **_: Any) -> list[Any]:
    """Over the last axis. A CPU has no such operator."""
    scale = rstd.view(*input.shape[:-1], 1)
    normed, slope = input * scale, grad_out if weight is None else grad_out * weight
    by_input = (slope - normed * (slope * normed).mean(-1, keepdim=True)) * scale
    return [by_input, (grad_out * normed).reshape(-1, input.shape[-1]).sum(0)]


_BY_HAND: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": attention.flash,
    "_flash_attention_backward": attention.flash,
    "_efficient_attention_forward": attention.efficient,
    "_efficient_attention_backward": attention.efficient,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "log_sigmoid_backward": lambda grad_output, self, **_: grad_output * (-self).sigmoid(),  # CUDA keeps no buffer.
}


def on_host(tensor: Tensor) -> Tensor:
    """The same bytes, as a CPU tensor."""
    if not tensor.is_cuda:
        return tensor
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), torch.device("cpu"), own.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def is_large_float(tensor: Tensor) -> bool:
    return tensor.numel() > _SMALL and tensor.is_floating_point()


def write_zeros(name: str, results: list[Tensor]) -> None:
    """Fills the results that have values, for an operator whose large tensors have none and so read as zeros."""
    for result in results:
        if result.numel() <= _SMALL or (result.is_cuda and not result.is_floating_point()):
            on_host(result).fill_(result.dtype == torch.bool and name in _TRUE_OF_ZEROS)


class OnCpu:
    """One operator."""

    def __init__(self, operator: OpOverload) -> None:
        self._operator, self._name, schema = operator, operator._opname, operator._schema.arguments
        self._defaults = {argument.name: argument.default_value for argument in schema}
        self.written = [argument.name for argument in schema if argument.alias_info and argument.alias_info.is_write]
        self._takes_numbers = torch._C._should_allow_numbers_as_tensors(self._name)
        self._is_random = torch.Tag.nondeterministic_seeded in operator.tags

    def write(self, given: Arguments, numbers: list[str], result: Any) -> None:
        """Into the tensors that a dry run has made or would have changed. `numbers` are given in place of tensors."""
        converted = self._converted(given, numbers)
        values = self._compute(converted, given.get("generator"))
        pairs = [(given[name], converted[name]) for name in self.written] or [(result, values)]
        for targets, sources in pairs:
            for target, source in zip(_as_list(targets), _as_list(sources), strict=False):  # Attention gives fewer.
                is_wanted = isinstance(target, Tensor) and target.numel() and source is not None
                if is_wanted and source.data_ptr() != target.data_ptr():
                    on_host(target).copy_(source)

    def run(self, given: Arguments) -> Any:
        """For an operator that has no dry run. Its results are new tensors on the device."""
        inputs = tensors_in(given.values())
        if not all(tensor.is_cuda for tensor in inputs):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {self._name} got cuda:0 and cpu")

        def to_device(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            dtype = inputs[0].dtype if value.dtype == torch.float32 and inputs[0].dtype in _HALVES else value.dtype
            result = torch.empty_like(value, dtype=dtype, device="cuda")
            on_host(result).copy_(value)
            return result

        values = self._compute(self._converted(given, []), None)
        return tuple(map(to_device, values)) if isinstance(values, tuple) else to_device(values)

    def _converted(self, given: Arguments, numbers: list[str]) -> Arguments:
        converted = {name: False if name == "half_to_float" else _for_cpu(value) for name, value in given.items()}
        if not self._takes_numbers:
            converted |= {name: torch.tensor(given[name], dtype=type(given[name]), device="cpu") for name in numbers}
        if self._name == "histc":  # Only CUDA's takes integers.
            converted["self"] = converted["self"].double()
        return converted

    def _compute(self, arguments: Arguments, generator: torch.Generator | None) -> Any:
        if self._name in _BY_HAND:
            return _BY_HAND[self._name](**self._defaults | arguments)
        if not self._is_random:
            return self._operator(**arguments)
        # The dry run has moved the device's generator on, so restoring that one replays these values.
        generator = generator or torch.cuda.default_generators[0]
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())))
            return self._operator(**arguments)


def _as_list(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _as_list(item)] if isinstance(value, list | tuple) else [value]


def _for_cpu(value: Any) -> Any:
    if isinstance(value, Tensor):
        return on_host(value).float() if value.dtype in _HALVES else on_host(value)
    if isinstance(value, list | tuple):
        return [_for_cpu(item) for item in value]
    if isinstance(value, torch.dtype):
        return torch.float32 if value in _HALVES else value
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return None if isinstance(value, torch.Generator) else value
