"""Counts what a pass's memory grows with. `step.memory` says how the counts are used."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PretrainedConfig

from ..arrays import Ints
from ..data.collation.fields import IGNORE_INDEX
from ..planning.rounding import round_up
from ..private.of_models import attention_of
from ..samples.samples import Samples
from ..step.layout import PassPlan
from ..step.memory import Load
from .attention.bucketed import arrange
from .loss.cross_entropy import bytes_of_sums
from .mixers import arrange_rows
from .parts import output_layer, uses_flash_attention
from .runner import ModelSetup


def load_of_batch(inputs: Any, config: PretrainedConfig | None) -> Load:
    """Of a micro-batch of the host's, whatever its fields mean."""
    tensors = _tensors(inputs)
    rows = {name: tensor for name, tensor in tensors.items() if name.endswith(("ids", "mask")) and tensor.ndim == 2}
    counts = {"the host's batch": 1, **{name: tensor.numel() for name, tensor in tensors.items()}}
    if not uses_flash_attention(config):
        counts |= {f"{name} squared": _scores(len(tensor), tensor.shape[1], config) for name, tensor in rows.items()}
    ids = [tensor for name, tensor in rows.items() if name.endswith(("input_ids", "prompt_ids", "completion_ids"))]
    positions = sum(map(torch.numel, ids))
    return Load(counts, positions, sum(tensor.numel() * tensor.shape[1] for tensor in ids) / 2, logits=positions)


def counts_of_calls(inputs: Any, distinct: float = 1) -> dict[str, int]:
    """Further counts of a micro-batch whose calls lose their padding, and compute a `distinct` share of the rest."""
    counts = {}
    for name, rows in _tensors(inputs).items():
        if name.endswith(("mask", "labels")) and rows.ndim == 2:
            lengths = (rows != (IGNORE_INDEX if "labels" in name else 0)).sum(1).tolist()
            counts[f"{name} tokens"] = int(sum(lengths) * (1 if "labels" in name else distinct))
            counts[f"{name} squares"] = sum(length**2 for length in lengths)
    return counts


@dataclass(frozen=True)
class PassLoads:
    """Gives the load of any pass over these samples from its plan, without building it."""

    samples: Samples
    setup: ModelSetup
    has_targets: bool
    in_one_kernel: bool
    """Whether attention takes memory in proportion to the tokens."""
    degree: int = 1
    """Of Ulysses."""

    def __call__(self, planned: PassPlan) -> Load:
        samples, chosen, rows = self.samples, planned.samples, self.samples.lengths.shape[1]
        positions = planned.positions(rows)
        if not chosen:  # It only keeps the ranks in step.
            return Load({"positions": positions}, positions, size=positions)
        given, indices = planned.outputs(rows), np.array(chosen)
        patches = 0 if samples.patches is None else int(samples.patches[indices].sum())
        counts = {"positions": positions, "rows of ids": given, "patches": patches}

        lengths = samples.lengths[indices].T.ravel()
        if planned.flat_length is None:
            scores = _scores(len(lengths), planned.width or 0, self._config)
            counts |= {"padded rows": positions, "scores": scores}
        else:
            padding = positions + planned.shared - int(lengths.sum())
            counts |= self._of_flat_row(planned, lengths, padding, patches > 0)
            if self.setup.mixers:
                counts["mixed"] = self._mixed(planned, lengths, padding)

        logits, known_bytes, objective = given, 0, self.setup.objective
        if self.has_targets:
            labels = round_up(int(samples.label_counts[indices].sum()) + 1, self.setup.multiple)
            counts |= {"logits": labels, "logits of a chunk": min(labels, samples.host_positions)}
            logits = labels if objective.skips and rows == 1 else given
            if self._trained_output_layer is not None:
                vocabulary = self._config.vocab_size
                known_bytes = bytes_of_sums(self._trained_output_layer, vocabulary, labels, samples.host_positions)
        chunked = rows == 1 and not objective.full_logits
        attended = planned.attended(lengths) / self.degree
        own = positions // self.degree, attended, logits // self.degree if rows == 1 else logits
        return Load(counts, *own, chunked, known_bytes, len(chosen), planned.size(rows))

    @cached_property
    def _config(self) -> PretrainedConfig:
        return self.setup.configs[0]

    @cached_property
    def _trained_output_layer(self) -> nn.Module | None:
        layer = output_layer(next(iter(self.setup.supports)))
        return layer if layer is not None and any(weight.requires_grad for weight in layer.parameters()) else None

    @cached_property
    def _has_one_kernel(self) -> bool:
        return self.in_one_kernel or uses_flash_attention(self._config)

    def _mixed(self, planned: PassPlan, lengths: Ints, padding: int) -> int:
        """The positions that a mixer sees: every path through the row, with its copies of a shared start."""
        setup = self.setup
        paths = [
            *(lengths[planned.trie.leaves(lengths)] if planned.trie else lengths).tolist(),
            *[padding] * (padding > 0),
        ]
        if setup.state_kernels:
            return sum(paths)
        return sum(rows * width for rows, width in arrange_rows(paths, self.samples.device, setup.multiple)[1])

    def _of_flat_row(self, planned: PassPlan, lengths: Ints, padding: int, has_media: bool) -> dict[str, int]:
        own = keys = lengths
        if planned.trie:  # `own` has each span's tokens, and `keys` those with its shared start.
            keys = lengths[planned.trie.order]
            own = keys - planned.trie.shared
        if self._has_one_kernel:
            return {"keys": int(keys[own > 0].sum()) + padding}
        config, positions, own, keys = self._config, int(own.sum()) + padding, own[own > 0], keys[own > 0]

        # Scores count where they are made, or have a mask.
        eager = attention_of(config) == "eager"
        everywhere = eager or has_media or keys.max() > (getattr(config, "sliding_window", None) or keys.max())
        groups, shapes, masked = arrange(own, keys, eager, getattr(config, "hidden_size", 0))
        counts = {"queries": 0, "keys": 0, "scores": _scores_in_a_position(config) * positions}
        for group in groups:
            height, width = shapes[group].max(axis=0).tolist()
            counts["queries"] += len(group) * height
            counts["keys"] += len(group) * width
            counts["scores"] += len(group) * height * width * bool(everywhere or masked[group[0]])
        return counts


def _scores(rows: int, width: int, config: PretrainedConfig | None) -> int:
    return rows * width * (width + _scores_in_a_position(config))


def _scores_in_a_position(config: PretrainedConfig | None) -> int:
    """A position takes at least the memory of so many. Counting it among them tightens the bound for long samples."""
    heads = getattr(config, "num_attention_heads", None)
    heads = heads if isinstance(heads, int) and heads else 64
    # SDPA's fused kernels have only a mask, which all heads share. A CPU has none with dropout.
    is_fused = config is not None and attention_of(config) == "sdpa" and getattr(config, "attention_dropout", 1) == 0
    return max(int(getattr(config, "hidden_size", 0)) // (1 if is_fused else heads), 16)


def _tensors(inputs: Any) -> dict[str, torch.Tensor]:
    return (
        {name: value for name, value in inputs.items() if torch.is_tensor(value)} if isinstance(inputs, Mapping) else {}
    )
