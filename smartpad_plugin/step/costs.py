"""Estimates a pass's time and memory from the model's sizes. No clock enters, so the same data gives the same plan."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..config.dimensions import Dimensions
from .ladder import Ladder, Saves
from .memory import Bytes, Load

# Attention's backward pass makes five products where its forward pass makes two.
ATTENTION_BACKWARD = 2.5
TILES = 8

_LAUNCH_SECONDS = 11e-6
# A backward pass launches this many operators for each of the forward pass.
_BACKWARD_OPERATORS = 1.7
# A mixer's convolution and recurrence take about this share of the time of its projections.
_RECURRENCE_SHARE = 0.5
_HOST_COPY_RATE = 25e9
# A chunk's logits and softmax take this many bytes for each word, and all logits at once with their gradient these.
_CHUNKED_LOGIT_BYTES, _MOST_CHUNK_BYTES, _LOGIT_BYTES = 8, 1.5e9, 12


class Rates(NamedTuple):
    """For each second of a training pass, which also has operators other than products."""

    flops: float
    bytes: float


_IN_16_BITS = {
    (10, 0): Rates(600e12, 7e12),
    (9, 0): Rates(310e12, 2.7e12),
    (8, 0): Rates(140e12, 1.6e12),
    (7, 0): Rates(45e12, 0.8e12),
    (7, 5): Rates(20e12, 0.3e12),
}
_OTHER_GPU, _CPU = Rates(75e12, 0.8e12), Rates(0.1e12, 0.01e12)
_FLOAT32_SLOWDOWN = 6


def rates_of(kind: str, capability: tuple[int, int] | None, activation_bytes: int) -> Rates:
    """`kind` is a type of device. A rate only says how many tokens a launch is worth, so it may be rough."""
    if kind == "cpu":
        return _CPU
    rates = _IN_16_BITS.get(capability or (0, 0), _OTHER_GPU)
    return rates if activation_bytes == 2 else rates._replace(flops=rates.flops / _FLOAT32_SLOWDOWN)


@dataclass(frozen=True)
class Costs:
    model: Dimensions
    rates: Rates
    activation_bytes: int
    weight_bytes: float
    adapter: bool
    reference: bool = False
    """Whether the loss also runs a reference model."""
    eager: bool = False
    """Whether attention keeps every score."""
    rank: int = 0
    """Of LoRA."""
    fused: bool = False
    """Whether neither norms nor adapters keep a copy of their input."""

    def seconds(self, load: Load, saves: Saves | None, layers: int) -> float:
        """Of the layers. `saves` is None for a pass without a backward pass."""
        model, forward = self.model, 1 + self.reference
        dense = attention = launches = float(forward)
        copies = 0.0
        if saves is not None:
            recomputed, tiled = (1 - saves.kept / layers, saves.tiled / layers) if layers else (0, 0)
            dense += recomputed + tiled * self._mlp_share + (1 if self.adapter else 2)
            attention += recomputed + ATTENTION_BACKWARD
            launches += recomputed + _BACKWARD_OPERATORS + tiled * TILES
            copies = 2 * saves.offloaded * load.positions * self.state_bytes / _HOST_COPY_RATE
        flops = 2 * dense * model.in_layers(model.used_experts) * load.positions
        flops += 4 * attention * model.queries * model.layers * load.attended
        flops += 2 * dense * model.in_layers(0) * _RECURRENCE_SHARE * load.counts.get("mixed", 0)
        launching = _LAUNCH_SECONDS * launches * model.layers * (100 if self.adapter else 60)
        # Each sweep reads the weights, however few its tokens. About half of that hides behind the arithmetic.
        reading = dense * model.in_layers(model.experts) * self.weight_bytes / self.rates.bytes / 2
        return max(launching, flops / self.rates.flops + copies) + reading

    def peaks(self, load: Load, ladder: Ladder, training: bool) -> Bytes:
        """For a pass that no measured one covers, and for `smartpad plan`. It leaves the weights' gradients out."""
        model, states = self.model, load.positions * self.state_bytes
        output: float = load.logits * model.words * (_CHUNKED_LOGIT_BYTES if load.chunked else _LOGIT_BYTES)
        output = min(output, _MOST_CHUNK_BYTES) if load.chunked else output
        heads = model.queries // max(model.head, 1)
        scores = 2 * load.attended * heads * (4 + self.activation_bytes) if self.eager else 0
        attention, mlp = load.positions * self._attention_bytes + scores, load.positions * self._mlp_bytes
        if not training:
            return np.array([4 * states + load.known_bytes + max(output, 0.6 * (attention + mlp) + scores)])
        kept, tiled, offloaded = np.array([ladder.saves(rung) for rung in range(3 * ladder.layers + 1)]).T
        held = (ladder.layers - offloaded + 4) * states + kept * (attention + mlp) + load.known_bytes
        # The backward pass of the last layer, which is first computed again unless it was kept.
        untiled = 1.3 * (attention + mlp) + scores - (kept > 0) * (attention + mlp)
        in_tiles = 1.5 * attention + 1.3 * mlp / TILES + scores
        in_layer = np.where(
            tiled > 0, np.maximum(in_tiles, (untiled - tiled * states) * (tiled < ladder.layers)), untiled
        )
        return held + np.maximum(output, in_layer)

    @cached_property
    def state_bytes(self) -> float:
        """Of a position, between layers. Autocast leaves it in the weights' type."""
        return self.model.width * (4 if self.weight_bytes == 4 else self.activation_bytes)

    @cached_property
    def _attention_bytes(self) -> float:
        """What a position keeps outside the MLP. Two norms keep their input in float32, and adapters theirs again."""
        model, copies = self.model, 0 if self.fused else 8 + 2 * self.adapter * self.activation_bytes
        return copies * model.width + (model.attention + 4 * model.width + 7 * self.rank) * self.activation_bytes

    @cached_property
    def _mlp_bytes(self) -> float:
        tensors = 5 if self.adapter and not self.fused else 4
        return tensors * self.model.inner * self.model.used_experts * self.activation_bytes

    @cached_property
    def _mlp_share(self) -> float:
        return 1 - self.model.in_layers(0) / self.model.in_layers(self.model.used_experts)
