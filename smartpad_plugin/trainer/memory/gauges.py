"""Measures a pass's memory: from the allocator's history, or elsewhere by following tensors.

The allocator's own peak would have to be reset, and the host logs it.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ...device.memory import DeviceMemory
from ...models.parts import models_of
from ...private.of_torch import TorchDispatchMode, local_shard, tree_leaves
from ...protocols import Trainer
from ...step.memory import Recomputation

# A step's inputs are held as batches, as samples, and as passes with their positions and targets.
_COPIES_OF_INPUTS = 4


def held_by(trainer: Trainer, batches: Sequence[Any]) -> int:
    """The bytes that a trainer holds between passes, for a device that does not tell."""
    models, kind = models_of(trainer, trainer.model), trainer.args.device.type
    weights = [weight for model in models for weight in model.parameters()]
    weights += [weight for group in getattr(trainer.optimizer, "param_groups", ()) for weight in group["params"]]
    found = [
        *weights,
        *(weight.grad for weight in weights),
        *(getattr(weight, "ds_tensor", None) for weight in weights),
    ]
    found += [buffer for model in models for buffer in model.buffers()]
    found += tree_leaves(list(getattr(trainer.optimizer, "state", {}).values()))
    # DDP has a copy of every gradient in its buckets.
    copied = trainer.model.parameters() if isinstance(trainer.model_wrapped, DistributedDataParallel) else ()
    buckets = sum(weight.nbytes for weight in copied if weight.requires_grad)
    inputs = [value for batch in batches if isinstance(batch, Mapping) for value in batch.values()]
    return _bytes(found, kind) + buckets + _COPIES_OF_INPUTS * _bytes(inputs, kind)


def _bytes(values: Iterable[Any], kind: str) -> int:
    return sum({id(storage): storage.nbytes() for storage in _storages(values, kind)}.values())


def _storages(values: Iterable[Any], kind: str) -> list[Any]:
    tensors = (local_shard(value) for value in values if isinstance(value, torch.Tensor))
    return [
        tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided and tensor.device.type == kind
    ]


class AllocatorHistory:
    """Within `measuring`, each `cut` ends a stretch. `peaks` then has the most that was held in each."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory
        self._cuts: list[tuple[int, int]] = []
        self.peaks: list[int] = []

    def held(self) -> int:
        return self._memory.held()

    def reached(self) -> int:
        return self._memory.peak()

    def cut(self) -> None:
        self._cuts.append((self._memory.changes_so_far(), self.held()))

    @contextmanager
    def measuring(self) -> Iterator[None]:
        with self._memory.tracing() as changes:
            self.cut()
            yield
            self.cut()
        first = self._cuts[0][0]
        if len(changes) < self._cuts[-1][0] - first:  # Someone has stopped the history.
            self.peaks = [self.reached()] * (len(self._cuts) - 1)
            return
        for (start, held), (end, _) in pairwise(self._cuts):
            self.peaks.append(max(accumulate(changes[start - first : end - first], initial=held)))


class Tensors(TorchDispatchMode):
    """Like `AllocatorHistory`. It adds each new tensor on a device of this `kind` to what was `held` at the start."""

    def __init__(self, kind: str, held: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kind, self._held, self._peak = kind, held, held
        self._sizes: dict[int, int] = {}
        self.peaks: list[int] = []

    def held(self) -> int:
        return self._held

    def reached(self) -> int:
        return max([self._peak, *self.peaks])

    def cut(self) -> None:
        self.peaks.append(self._peak)
        self._peak = self._held

    @contextmanager
    def measuring(self) -> Iterator[None]:
        with self:
            yield
        self.cut()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if not getattr(operator, "is_view", False):
            given = _storages([*args, *(kwargs or {}).values()], self._kind)
            for storage in _storages(result if isinstance(result, tuple | list) else [result], self._kind):
                if id(storage) not in self._sizes and not any(storage is known for known in given):
                    self._sizes[id(storage)] = storage.nbytes()
                    self._held += storage.nbytes()
                    weakref.finalize(storage, self._free, id(storage))
            self._peak = max(self._peak, self._held)
        return result

    def _free(self, key: int) -> None:
        self._held -= self._sizes.pop(key)


class Timeline:
    """One measured pass, in stretches that end wherever a checkpointed layer ends or is computed again."""

    def __init__(self, memory: DeviceMemory | None, device: torch.device, held: int) -> None:
        self.gauge = AllocatorHistory(memory) if memory and memory.can_trace() else Tensors(device.type, held)
        self.calls: list[Recomputation] = []
        self._start, self._cuts = held, 0

    @property
    def stretches(self) -> list[int]:
        """Once the pass has ended: the peak of each, beyond what was held at the start."""
        return [peak - self._start for peak in self.gauge.peaks]

    def watch(self, layer: int, function: Callable[..., Any], checkpointed: Callable[..., Any]) -> Any:
        """What a layer holds when it has run again is what it would have kept."""
        call = Recomputation(layer)

        def run(*args: Any, **kwargs: Any) -> Any:
            if not call.first or call.end:
                return function(*args, **kwargs)
            call.end, before = self._cut(), self.gauge.held()
            try:
                return function(*args, **kwargs)
            finally:  # torch ends it by an exception, once it has all that the backward pass needs.
                call.size = max(self.gauge.held() - before, 0)

        output, call.first = checkpointed(run), self._cut()
        self.calls.append(call)
        return output

    def _cut(self) -> int:
        """Return the number of the stretch that begins."""
        self.gauge.cut()
        self._cuts += 1
        return self._cuts
