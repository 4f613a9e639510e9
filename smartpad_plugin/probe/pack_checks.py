"""Finds out whether the stock run lets the samples of a pack see each other.

That depends on the pack's fields, the kind of attention, the model's layers, the trainer and a host's patches. So a
short pack of the same form goes through the trainer's own loss, twice, with other neighbours around one sample.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ..models.parts import has_experts, text_config, unwrap_model, uses_flash_attention
from ..models.runner import ModelSetup, run_pass
from ..passes.build import Pass
from ..planning.rounding import round_up
from ..samples.packs import Form
from .made_up import made_up
from .tolerances import NEIGHBOURS_IN_FLOAT32, errors, leaks

_NEIGHBOUR, _PADDING, _LEAST_WIDTH = 7, 2, 32
IN_PART = "in the probe, the samples of a pack saw each other in only some layers"


@dataclass
class Neighbours:
    """`loss_of` is the trainer's loss, and a row's width is a multiple of `multiple`."""

    model: nn.Module
    loss_of: Callable[[dict[str, Any]], Any]
    form: Form
    multiple: int
    precise: bool
    device: torch.device

    def pack(self, first: int = 0, last: int = 1) -> dict[str, Any]:
        """Its middle sample stands between two of the neighbours 0 and 1."""
        neighbours = self._ids[:, : self._middle.start], self._ids[:, self._middle.stop :][:, :_NEIGHBOUR]
        padding = self._ids[:, self._middle.stop + _NEIGHBOUR :]
        ids = torch.cat([neighbours[first], self._ids[:, self._middle], neighbours[last], padding], dim=1)
        return self.form.made_up(ids, [_NEIGHBOUR, self._middle.stop - _NEIGHBOUR, _NEIGHBOUR])

    def are_apart(self, twice: bool) -> bool:
        """Rounding cannot hide a leak. Running each pack `twice` shows the kernels' noise."""
        plain, *others = zip(self._states, self._run_all() if twice else self._states, strict=True)
        close = self.precise and errors(others[0][0], plain[0]).max() <= NEIGHBOURS_IN_FLOAT32
        return bool(close) or not leaks(plain, others)

    def check_whole(self, whole: Pass, setup: ModelSetup, has_state: bool) -> str | None:
        """Why the pack's rows cannot be taken for samples, as in the pass `whole`, or None."""
        found, (plain, swapped, *_) = run_pass(whole, setup, self._middle_states), self._states
        # Recurrent layers may leak where attention does not, and 16 bits would hide which of the two it was.
        plain_mask = self.form.mask_type and not uses_flash_attention(text_config(self.model))
        unsure = self.form.dense or (has_state and not (plain_mask or self.precise))
        return IN_PART if unsure or not errors(found, plain).median() < errors(swapped, plain).median() / 2 else None

    @cached_property
    def _ids(self) -> torch.Tensor:
        rows, width = 2 - self.form.one_row, round_up(_LEAST_WIDTH, self.multiple)
        samples = made_up([[rows * width]], text_config(self.model).vocab_size, self.device)
        return samples.tokens["input_ids"].view(rows, width).to(self.device)

    @property
    def _middle(self) -> slice:
        return slice(_NEIGHBOUR, self._ids.shape[1] - _NEIGHBOUR - _PADDING * self.form.masks_padding)

    @cached_property
    def _states(self) -> list[torch.Tensor]:
        return self._run_all()

    def _run_all(self) -> list[torch.Tensor]:
        orders = [(0, 1), (1, 0), *[(1, 1)] * (has_experts(self.model) and not self.precise)]
        return [self._middle_states(self.pack(*order)) for order in orders]

    def _middle_states(self, inputs: dict[str, Any]) -> torch.Tensor:
        hidden: list[torch.Tensor] = []
        backbone = unwrap_model(self.model).get_decoder()
        with backbone.register_forward_hook(lambda _, __, output: hidden.append(output[0]), prepend=True):
            self.loss_of(inputs)
        return hidden[0][0, self._middle].float()
