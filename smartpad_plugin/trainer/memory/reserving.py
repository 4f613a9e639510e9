"""Keeps torch's allocator from filling the GPU with free blocks while passes take more than the host's would."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...device.memory import DeviceMemory
from .limits import MemoryLimits

# With fewer free blocks than this share of a pass's memory, the pass shows the allocator's own gap.
_FEW = 0.1


class Reserving:
    def __init__(self, device: DeviceMemory) -> None:
        self._device = device
        self._widest = 0
        """The positions of the largest pass for whose tensors the allocator has blocks."""
        self.has_grown = False
        """Whether it may hold more than the host's passes would have left with it."""

    def release(self) -> None:
        self._device.release()
        self._widest, self.has_grown = 0, False

    @contextmanager
    def around(self, limits: MemoryLimits, positions: int, needs: float, has_room: bool) -> Iterator[bool]:
        """The pass `needs` so much more than is held. If it `has_room`, that leaves enough outside torch.

        A wider pass than before can use few of the free blocks. Yields whether the pass begins without any.
        """
        device, before = self._device, self._device.reserved()
        expected = before + (needs if positions > self._widest else 0)
        is_fresh = before - device.held() < _FEW * needs
        if has_room and not is_fresh and expected > limits.most_reserved:
            self.release()
            is_fresh = True
        self._widest = max(self._widest, positions)
        yield is_fresh
        if has_room and (after := device.reserved()) > max(before, limits.most_reserved):
            limits.note_creep(after)
            self.release()
