"""The boundaries within a flattened row."""

from functools import cached_property
from typing import Any

import numpy as np
import torch


class Spans:
    """The samples of one row, and the padding after them, which counts as one more sequence."""

    def __init__(self, sample_lengths: list[int], padding: int, device: torch.device) -> None:
        self.sample_lengths = sample_lengths
        self.lengths = [*sample_lengths, padding] if padding else sample_lengths
        self.total = sum(self.lengths)
        self.longest = max(self.lengths)
        self.device = device
        self.attended_in_turn = False
        """Set once attention has run sample by sample. Its memory may then grow with the square of a length."""
        self._bounds = np.cumsum([0, *self.lengths])
        self._placed: dict[torch.device, torch.Tensor] = {}
        self.positions = np.arange(self.total) - np.repeat(self._bounds[:-1], self.lengths)

    @cached_property
    def position_ids(self) -> torch.Tensor:
        return torch.from_numpy(self.positions[None]).to(self.device, non_blocking=True)

    def cu_seq_lens(self, device: torch.device) -> torch.Tensor:
        """Under a `device_map`, each layer needs them on its own device."""
        if device not in self._placed:
            self._placed[device] = torch.from_numpy(self._bounds.astype(np.int32)).to(device, non_blocking=True)
        return self._placed[device]

    def flash_arguments(self) -> dict[str, Any]:
        bounds = self.cu_seq_lens(self.device)
        return {
            "cu_seq_lens_q": bounds,
            "cu_seq_lens_k": bounds.clone(),  # Dynamo breaks on a tensor that is passed twice.
            "max_length_q": self.longest,
            "max_length_k": self.longest,
        }
