"""Reads a device's memory: from CUDA's allocator, or elsewhere by following tensors."""

import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...models.parts import models_of
from ...step.memory import Recomputation

# A step's inputs are held as batches, as samples, and as passes with their positions and targets.
_COPIES_OF_INPUTS = 4


@dataclass
class Card:
    device: torch.device
    _earlier_peak: int = 0

    def capacity(self) -> int:
        """What this process's tensors could take. Other processes and libraries have their part already."""
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(self.device)
        return int(min(free + torch.cuda.memory_reserved(self.device), allowed))

    def held(self) -> int:
        return int(torch.cuda.memory_allocated(self.device))

    def peak(self) -> int:
        return int(torch.cuda.max_memory_allocated(self.device))

    def highest(self) -> int:
        """The peak as it would be if smartpad had never reset it."""
        return max(self._earlier_peak, self.peak())

    def reset_peak(self) -> None:
        self._earlier_peak = self.highest()
        torch.cuda.reset_peak_memory_stats(self.device)

    def following(self) -> AbstractContextManager[None]:
        return nullcontext()

    def now(self) -> float:
        torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def release(self) -> None:
        torch.cuda.empty_cache()


def card_of(trainer: Any) -> Card | None:
    if (device := trainer.args.device).type != "cuda":
        return None
    return Card(torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index))


class Tensors(TorchDispatchMode):
    """Between passes it adds up what the trainer holds. Within a measured one, it follows each new tensor."""

    def __init__(self, trainer: Any, batches: Sequence[Any]) -> None:
        super().__init__()
        self._trainer, self._kind, self._batches = trainer, trainer.args.device.type, batches
        self._sizes: dict[int, int] | None = None
        self._held = self._peak = 0

    def held(self) -> int:
        if self._sizes is not None:
            return self._held
        trainer, models = self._trainer, models_of(self._trainer, self._trainer.model)
        weights = [each for model in models for each in model.parameters()]
        weights += [each for group in getattr(trainer.optimizer, "param_groups", ()) for each in group["params"]]
        found = [*weights, *(each.grad for each in weights), *(getattr(each, "ds_tensor", None) for each in weights)]
        found += [each for model in models for each in model.buffers()]
        found += tree_leaves(list(getattr(trainer.optimizer, "state", {}).values()))
        # DDP has a copy of every gradient in its buckets.
        copied = trainer.model.parameters() if isinstance(trainer.model_wrapped, DistributedDataParallel) else ()
        buckets = sum(each.nbytes for each in copied if each.requires_grad)
        inputs = [each for batch in self._batches if isinstance(batch, Mapping) for each in batch.values()]
        return self._bytes(found) + buckets + _COPIES_OF_INPUTS * self._bytes(inputs)

    def _bytes(self, values: Any) -> int:
        return sum({id(each): each.nbytes() for each in self._storages(values)}.values())

    def peak(self) -> int:
        return self._peak

    def reset_peak(self) -> None:
        self._peak = self._held

    @contextmanager
    def following(self) -> Iterator[None]:
        self._held, self._sizes = self.held(), {}
        try:
            with self:
                yield
        finally:
            self._sizes = None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, sizes = operator(*args, **kwargs or {}), self._sizes
        if sizes is not None and not getattr(operator, "is_view", False):
            given = self._storages([*args, *(kwargs or {}).values()])
            for storage in self._storages(result if isinstance(result, tuple | list) else [result]):
                if id(storage) not in sizes and not any(storage is each for each in given):
                    sizes[id(storage)] = storage.nbytes()
                    self._held += storage.nbytes()
                    weakref.finalize(storage, self._free, sizes, id(storage))
            self._peak = max(self._peak, self._held)
        return result

    def _free(self, sizes: dict[int, int], key: int) -> None:
        self._held -= sizes.pop(key) * (sizes is self._sizes)

    def _storages(self, values: Any) -> list[Any]:
        tensors = (getattr(each, "_local_tensor", each) for each in values if isinstance(each, torch.Tensor))
        return [
            each.untyped_storage()
            for each in tensors
            if each.layout == torch.strided and each.device.type == self._kind
        ]


class Timeline:
    """One measured pass, in stretches that end wherever a checkpointed layer ends or is computed again."""

    def __init__(self, gauge: Card | Tensors) -> None:
        self._gauge, self.start = gauge, gauge.held()
        self.stretches: list[int] = []
        """The peak of each, beyond `start`."""
        self.calls: list[Recomputation] = []
        gauge.reset_peak()

    def cut(self) -> int:
        """Return the number of the stretch that begins."""
        self.stretches.append(self._gauge.peak() - self.start)
        self._gauge.reset_peak()
        return len(self.stretches)

    def watch(self, layer: int, function: Callable[..., Any], checkpointed: Callable[..., Any]) -> Any:
        """What a layer holds when it has run again is what it would have kept."""
        call = Recomputation(layer)

        def run(*args: Any, **kwargs: Any) -> Any:
            if not call.first or call.end:
                return function(*args, **kwargs)
            call.end, before = self.cut(), self._gauge.held()
            try:
                return function(*args, **kwargs)
            finally:  # torch ends it by an exception, once it has all that the backward pass needs.
                call.size = max(self._gauge.held() - before, 0)

        output, call.first = checkpointed(run), self.cut()
        self.calls.append(call)
        return output
