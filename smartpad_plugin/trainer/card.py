"""Reads a CUDA card's memory. The peak is never reset, since the hosts log it."""

import time
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Card:
    device: torch.device

    def free_bytes(self) -> int:
        """What tensors could still take. Other processes and libraries have their part already."""
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(self.device)
        return int(min(free + torch.cuda.memory_reserved(self.device), allowed)) - self.held_bytes()

    def held_bytes(self) -> int:
        return int(torch.cuda.memory_allocated(self.device))

    def peak_bytes(self) -> int:
        return int(torch.cuda.max_memory_allocated(self.device))

    def now(self) -> float:
        torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def release(self) -> None:
        torch.cuda.empty_cache()


def card_of(trainer: Any) -> Card | None:
    """None where a budget may not follow measurements: off CUDA, over several cards, or if a run has to repeat."""
    device, spread = trainer.args.device, getattr(trainer, "is_model_parallel", False)  # PPO's trainer lacks it.
    if device.type != "cuda" or trainer.args.full_determinism or spread:
        return None
    return Card(torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index))
