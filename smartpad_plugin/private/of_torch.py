"""What torch has no public way to."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

from ..patching import shadow_attr

HookTable = dict[int, Any]

# The functions through which a module's forward pass and a backward pass run.
FORWARD_AND_BACKWARD = ("_call_impl", "_engine_run_backward")
# Attributes of a weight that FSDP1 has sharded.
FSDP_MARKS = ("_fsdp_flattened", "_is_flat_param")


def hooks_of(module: nn.Module | None, kind: str) -> HookTable:
    """`kind` is `forward`, `forward_pre`, `backward` or `backward_pre`. None gives the hooks on all modules."""
    owner, prefix = (nn.modules.module, "_global") if module is None else (module, "")
    return getattr(owner, f"{prefix}_{kind}_hooks")


def hooks_of_weight(weight: Tensor) -> tuple[HookTable | None, HookTable | None]:
    return weight._backward_hooks, weight._post_accumulate_grad_hooks


def below_multi_grad_hook(hook: Any) -> Any:
    """The function that was given to `register_multi_grad_hook`, or else the hook itself."""
    is_torchs = inspect.isfunction(hook) and hook.__qualname__.startswith("register_multi_grad_hook.")
    return inspect.getclosurevars(hook).nonlocals.get("fn", hook) if is_torchs else hook


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's own table, which shows later changes."""
    return module._modules


def own_weight(module: nn.Module) -> Tensor | None:
    """Without running a property or a parametrisation."""
    return module._parameters.get("weight")


def put_buffer(module: nn.Module, name: str, buffer: Tensor) -> None:
    """Without running the hooks of registration."""
    module._buffers[name] = buffer


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile(module)` or by `module.compile()`."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def below_compiler(model: nn.Module) -> Any:
    return getattr(model, "_modules", {}).get("_orig_mod", model)


def changes_its_input(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def local_shard(tensor: Tensor) -> Tensor:
    """Of a DTensor. Any other tensor is its own."""
    return getattr(tensor, "_local_tensor", tensor)


def replacing_ddp_forward(model: nn.Module, forward: Callable[..., Tensor]) -> AbstractContextManager[None]:
    """DDP calls `forward` in place of the module that it wraps."""
    return shadow_attr(model, _run_ddp_forward=forward)


def after_backward(callback: Callable[[], None]) -> None:
    """Within a backward pass: call this when that pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def store() -> Any:
    """The key-value store of the default process group."""
    return dist.distributed_c10d._get_default_store()


def varlen_kernel(*args: Any, **kwargs: Any) -> Any:
    """The kernel below `varlen_attn`."""
    return torch.ops.aten._flash_attention_forward(*args, **kwargs)


def keeps_allocator_history() -> bool:
    return bool(torch._C._cuda_isHistoryEnabled())


def start_allocator_history() -> None:
    torch.cuda.memory._record_memory_history("all", context=None, stacks="python")


def stop_allocator_history() -> None:
    torch.cuda.memory._record_memory_history(None)


def allocator_history(device: torch.device) -> list[dict[str, Any]]:
    return list(torch.cuda.memory._snapshot()["device_traces"][device.index])


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of it would run any hook, of its own or of all modules."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or torch.nn.modules.module._has_any_global_hook())


def with_parameters(copied: nn.Module, parameters: Mapping[str, nn.Parameter]) -> nn.Module:
    """A shallow copy of a module shares its table of parameters. This gives it one of its own."""
    vars(copied)["_parameters"] = dict(parameters)
    for name in parameters:  # FSDP sets a weight as a plain attribute.
        vars(copied).pop(name, None)
    return copied


def has_fused_rms_norm(device: torch.device) -> bool:
    """Elsewhere `rms_norm` is made of the same small operators as a model's own."""
    name = "aten::_fused_rms_norm_backward"
    is_known = device.type == "cuda" and torch._C._dispatch_has_kernel(name)
    return is_known and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")
