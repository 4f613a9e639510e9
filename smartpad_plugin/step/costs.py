"""Estimates a pass's time and memory from the model's sizes. No clock enters, so the same data gives the same plan.

The counts of tensors and operators are those of a layer like Llama's, on the simulated GPU.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ..config.dimensions import Dimensions
from .ladder import Ladder, Saves, saves_by_rung
from .memory import Bytes, Load

Lora = Literal["fused", "quantised", "stock"]
"""Whose code computes it: smartpad's, or PEFT's for quantised or for plain layers."""

# Attention's backward pass makes five products where its forward pass makes two.
ATTENTION_BACKWARD = 2.5
TILES = 8

_LAUNCH_SECONDS = 11e-6
# A backward pass launches this many operators, and moves this many bytes, for each of the forward pass.
_BACKWARD_OPERATORS, _BACKWARD_TRAFFIC = 1.7, 2
# A layer's operators in a forward pass, and its memory traffic outside products, in multiples of its activations.
_BY_LORA: dict[Lora | None, tuple[int, float]] = {
    None: (28, 1.9),
    "fused": (59, 3.35),
    "quantised": (72, 4.9),
    "stock": (76, 6.6),
}
_TRAFFIC_OF_DROPOUT, _TRAFFIC_OF_CASTS = 1.0, 1.4
# What a norm adds unless it is fused: operators, and bytes for each number.
_NORM_OPERATORS, _NORM_TRAFFIC = 6, 37
# Attention runs at this share of the rate of products.
_ATTENTION_RATE = 0.5
# A mixer's convolution and recurrence take about this share of the time of its projections.
_RECURRENCE_SHARE = 0.5
_HOST_COPY_RATE = 25e9
# A chunk's logits and softmax take this many bytes for each word.
_CHUNKED_LOGIT_BYTES, _MOST_CHUNK_BYTES = 8, 1.5e9
# The bytes that a loss and its backward pass move for each logit: in chunks, and all at once.
_CHUNKED_LOGIT_TRAFFIC, _LOGIT_TRAFFIC = 29, 46


class Rates(NamedTuple):
    """For each second: of matrix products, and of memory traffic."""

    flops: float
    bytes: float


H100 = (9, 0)
_IN_16_BITS = {
    (10, 0): Rates(1300e12, 7e12),
    H100: Rates(650e12, 2.7e12),
    (8, 0): Rates(240e12, 1.6e12),
    (7, 0): Rates(90e12, 0.8e12),
    (7, 5): Rates(25e12, 0.3e12),
}
_OTHER_GPU, _CPU = Rates(140e12, 0.8e12), Rates(0.1e12, 0.1e12)
_FLOAT32_SLOWDOWN = 12


def rates_of(kind: str, capability: tuple[int, int] | None, activation_bytes: int) -> Rates:
    """`kind` is a type of device. A rate only says how many tokens a launch is worth, so it may be rough."""
    if kind == "cpu":
        return _CPU
    rates = _IN_16_BITS.get(capability or (0, 0), _OTHER_GPU)
    return rates if activation_bytes == 2 else rates._replace(flops=rates.flops / _FLOAT32_SLOWDOWN)


def lora_of(fuses: bool, is_plain: bool, weight_bytes: float) -> Lora:
    """A variant such as DoRA is not plain."""
    return "stock" if not is_plain else "quantised" if weight_bytes < 2 else "fused" if fuses else "stock"


class Phases(NamedTuple):
    """A training pass's peaks."""

    at_output: Bytes
    """In the loss, before the layers have gradients."""
    in_layers: Bytes


@dataclass(frozen=True)
class Costs:
    model: Dimensions
    rates: Rates
    activation_bytes: int
    weight_bytes: float
    lora: Lora | None
    """None trains the weights themselves."""
    reference: bool = False
    """Whether the loss also runs a reference model."""
    eager: bool = False
    """Whether attention keeps every score."""
    rank: int = 0
    dropout: bool = False
    """Both of LoRA."""
    fused_norms: bool = False
    logit_bytes: float = 12
    """What a loss that has all logits at once holds for each."""

    def seconds(self, load: Load, saves: Saves | None, layers: int, in_loops: float = 0) -> float:
        """Of the layers. `saves` is None for a pass without a backward pass. `in_loops` counts further operators."""
        model, rates, forward = self.model, self.rates, 1 + self.reference
        dense = attention = launches = traffic = float(forward)
        copies = 0.0
        if saves is not None:
            recomputed, tiled = (1 - saves.kept / layers, saves.tiled / layers) if layers else (0, 0)
            dense += recomputed * self._recomputed_share + tiled * self._mlp_share + (1 if self.lora else 2)
            attention += recomputed + ATTENTION_BACKWARD
            launches += recomputed + _BACKWARD_OPERATORS + tiled * TILES
            traffic += recomputed + tiled * self._mlp_share + _BACKWARD_TRAFFIC
            copies = 2 * saves.offloaded * load.positions * self.state_bytes / _HOST_COPY_RATE
        flops = 2 * dense * self._used_weights * load.positions
        flops += 4 * attention * model.queries * model.layers * load.attended / _ATTENTION_RATE
        flops += 2 * dense * model.in_layers(0) * _RECURRENCE_SHARE * load.counts.get("mixed", 0)
        working = flops / rates.flops + traffic * self._traffic * load.positions / rates.bytes + copies
        # Each sweep reads the weights, however few its tokens. About half of that hides behind the arithmetic.
        reading = dense * model.in_layers(model.experts) * self.weight_bytes / rates.bytes / 2
        return max(_LAUNCH_SECONDS * launches * (self._operators + in_loops), working + reading)

    def output_seconds(self, load: Load) -> float:
        """Of the output layer and the loss, in training. They hardly depend on how a step is cut."""
        logits, sweeps = load.logits * self.model.words, 1 + self.reference + (1 if self.lora else 2)
        traffic = _CHUNKED_LOGIT_TRAFFIC if load.chunked else _LOGIT_TRAFFIC * (1 + self.reference / 3)
        return logits * (2 * sweeps * self.model.width / self.rates.flops + traffic / self.rates.bytes)

    def peaks(self, load: Load, ladder: Ladder, training: bool) -> Bytes:
        """For a pass that no measured one covers. It leaves the weights' gradients out."""
        if training:
            return np.maximum(*self.phases(load, ladder))
        in_layer = 0.6 * (self._attention_bytes + self._mlp_bytes) * load.positions + 1.6 * self._scores(load)
        return np.array([4 * load.positions * self.state_bytes + load.known_bytes + max(self._output(load), in_layer)])

    def phases(self, load: Load, ladder: Ladder) -> Phases:
        states, scores = load.positions * self.state_bytes, self._scores(load)
        attention, mlp = load.positions * self._attention_bytes + scores, load.positions * self._mlp_bytes
        kept, tiled, offloaded = saves_by_rung(ladder.layers, ladder.tiles)
        held = (ladder.layers - offloaded + 4) * states + kept * (attention + mlp) + load.known_bytes
        # The backward pass of the last layer, which is first computed again unless it was kept.
        untiled = 1.3 * (attention + mlp) + scores - (kept > 0) * (attention + mlp)
        to_attention = 2 * load.positions * self.model.attention * self.activation_bytes - 2 * states
        in_tiles = attention + max(1.3 * mlp / TILES, to_attention) + 1.5 * scores
        in_layer = np.where(
            tiled > 0, np.maximum(in_tiles, (untiled - tiled * states) * (tiled < ladder.layers)), untiled
        )
        return Phases(held + self._output(load), held + in_layer)

    @cached_property
    def state_bytes(self) -> float:
        """Of a position, between layers. Autocast leaves it in the weights' type."""
        return self.model.width * (4 if self.weight_bytes == 4 else self.activation_bytes)

    def _output(self, load: Load) -> float:
        logits = load.logits * self.model.words
        return min(logits * _CHUNKED_LOGIT_BYTES, _MOST_CHUNK_BYTES) if load.chunked else logits * self.logit_bytes

    def _scores(self, load: Load) -> float:
        heads = self.model.queries // max(self.model.head, 1)
        return 2 * load.attended * heads * (4 + self.activation_bytes) if self.eager else 0

    @cached_property
    def _copies_inputs(self) -> bool:
        """Whether each adapter keeps a copy of its input."""
        return self.lora == "stock" or self.dropout

    @cached_property
    def _attention_bytes(self) -> float:
        """What a position keeps outside the MLP."""
        model = self.model
        numbers = model.attention + 2 * model.width + model.normalised + 7 * self.rank
        in_float32 = 0 if self.fused_norms and self.weight_bytes < 4 else 4 * model.normalised
        return (
            numbers * self.activation_bytes + in_float32 + self._copies_inputs * (7 * model.width + 3 * model.queries)
        )

    @cached_property
    def _mlp_bytes(self) -> float:
        return (4 + self._copies_inputs) * self.model.inner * self.model.used_experts * self.activation_bytes

    @cached_property
    def _used_weights(self) -> float:
        """Those that a token meets. An adapter's count once more, for their own gradient."""
        model = self.model
        in_adapters = self.rank * model.layers * (7 * model.width + model.attention + 3 * model.inner)
        return model.in_layers(model.used_experts) + 1.4 * in_adapters

    @cached_property
    def _mlp_share(self) -> float:
        return 1 - self.model.in_layers(0) / self.model.in_layers(self.model.used_experts)

    @cached_property
    def _recomputed_share(self) -> float:
        """Of a layer's products. With fused LoRA, a checkpoint stops before the last."""
        return 1 - self._mlp_share / 3 * (self.lora == "fused")

    @cached_property
    def _operators(self) -> float:
        """Of a forward pass through all layers."""
        norms = 0 if self.fused_norms else 4 if self.model.more_norms else 2
        return self.model.layers * (_BY_LORA[self.lora][0] + 7 * self.dropout + norms * _NORM_OPERATORS)

    @cached_property
    def _traffic(self) -> float:
        """The bytes that a forward pass through all layers moves for each position, outside products."""
        model, casts = self.model, self.weight_bytes > self.activation_bytes
        activations = (model.attention + 4 * model.width + 4 * model.inner * model.used_experts) * self.activation_bytes
        multiple = _BY_LORA[self.lora][1] + self.dropout * _TRAFFIC_OF_DROPOUT + casts * _TRAFFIC_OF_CASTS
        return model.layers * (multiple * activations + (not self.fused_norms) * _NORM_TRAFFIC * model.normalised)
