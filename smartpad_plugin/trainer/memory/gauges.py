"""Measures a pass's memory: from the allocator's history, or elsewhere by following tensors.

The allocator's own peak would have to be reset, and the host logs it.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, pairwise
from math import inf
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ...device.memory import DeviceMemory
from ...models.parts import models_of
from ...patching import Method
from ...private.of_torch import TorchDispatchMode, changes_its_input, local_shard, tree_leaves, tree_map_only
from ...protocols import Trainer
from ...step.memory import LayerCall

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
    """Like `AllocatorHistory`. It adds each new tensor on a device of this `kind` to what was `held` at the start.

    It refuses an operator whose result would pass `limit`.
    """

    def __init__(self, kind: str, held: int, limit: float = inf) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kind, self._held, self._peak, self._limit = kind, held, held, limit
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
        if self._limit < inf and (needed := self._held + _bytes_of_result(operator, args, kwargs or {})) > self._limit:
            self._peak = needed
            raise torch.OutOfMemoryError(f"`{operator}` would pass `smartpad.memory_limit`.")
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


def _bytes_of_result(operator: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """From a call on tensors without memory. 0 for an operator that makes none, or whose result depends on values."""
    if operator.namespace == "aten" and not operator.is_view and not changes_its_input(operator):
        with suppress(Exception):
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            result = operator(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
            given = tree_leaves((args, kwargs))
            return _bytes([*given, *tree_leaves(result)], "meta") - _bytes(given, "meta")
    return 0


class Timeline:
    """One measured pass, in stretches that end wherever a layer begins or ends, forward or backward."""

    def __init__(self, gauge: AllocatorHistory | Tensors) -> None:
        self.gauge, self.calls = gauge, list[LayerCall]()
        self._start, self._cuts = gauge.held(), 0

    @property
    def stretches(self) -> list[int]:
        """Once the pass has ended: the peak of each, beyond what was held at the start."""
        return [peak - self._start for peak in self.gauge.peaks]

    def kept(self, call: LayerCall, run: Callable[[], Any]) -> Any:
        def begin_backward(_: torch.Tensor) -> None:
            call.backward = self._cut()

        call.forward, before = self._cut(), self.gauge.held()
        output = run()
        # A checkpoint would hold the outputs too, and the input, which a kept layer may let go of.
        outputs = sum(value.nbytes for value in tree_leaves(output) if isinstance(value, torch.Tensor))
        call.kept_bytes = max(self.gauge.held() - before - outputs - call.input_bytes, 0)
        self._end(call)
        states = output[0] if isinstance(output, tuple) else output
        if isinstance(states, torch.Tensor) and states.requires_grad:
            states.register_hook(begin_backward)
        return output

    def checkpointed(self, call: LayerCall, function: Method, checkpoint: Callable[[Method], Any]) -> Any:
        """What a layer holds when it has run again is what it would have kept."""
        has_run = False

        def run(*args: Any, **kwargs: Any) -> Any:
            if not has_run or call.backward:
                return function(*args, **kwargs)
            call.backward, before = self._cut(), self.gauge.held()
            try:
                return function(*args, **kwargs)
            finally:  # torch ends it by an exception, once it has all that the backward pass needs.
                call.kept_bytes = max(self.gauge.held() - before, 0)

        call.forward = self._cut()
        output, has_run = checkpoint(run), True
        self._end(call)
        return output

    def _end(self, call: LayerCall) -> None:
        self._cut()
        self.calls.append(call)

    def _cut(self) -> int:
        """Return the number of the stretch that begins."""
        self.gauge.cut()
        self._cuts += 1
        return self._cuts
