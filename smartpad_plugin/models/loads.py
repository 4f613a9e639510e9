"""Counts what a pass's memory grows with. `step.memory` says how the counts are used."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import PretrainedConfig

from ..data.collation.fields import IGNORE_INDEX
from ..passes.build import Pass
from ..passes.spans import Spans
from ..private.of_models import attention_of
from ..samples.media import Parts
from ..step.memory import KNOWN_BYTES, Load
from .attention.bucketed import arrange
from .loss.cross_entropy import bytes_of_sums
from .mixers import arrange_rows
from .parts import output_layer, text_config, uses_flash_attention
from .runner import ModelSetup


def load_of_batch(inputs: Any, config: PretrainedConfig | None) -> Load:
    """Of a micro-batch of the host's, whatever its fields mean."""
    tensors = _tensors(inputs)
    rows = {name: tensor for name, tensor in tensors.items() if name.endswith(("ids", "mask")) and tensor.ndim == 2}
    squares = (
        {}
        if uses_flash_attention(config)
        else {f"{name} squared": _scores(tensor, config) for name, tensor in rows.items()}
    )
    return {"the host's batch": 1, **{name: tensor.numel() for name, tensor in tensors.items()}, **squares}


def load_of_calls(inputs: Any, distinct: float = 1) -> Load:
    """Further counts of a micro-batch whose calls lose their padding, and compute a `distinct` share of the rest."""
    rows = {
        name: tensor
        for name, tensor in _tensors(inputs).items()
        if name.endswith(("mask", "labels")) and tensor.ndim == 2
    }
    counts = {
        name: (tensor != (IGNORE_INDEX if "labels" in name else 0)).sum(1).tolist() for name, tensor in rows.items()
    }
    load = {f"{name} tokens": int(sum(own) * (1 if "labels" in name else distinct)) for name, own in counts.items()}
    return load | {f"{name} squares": sum(length**2 for length in own) for name, own in counts.items()}


def load_of_pass(step_pass: Pass, setup: ModelSetup, in_one_kernel: bool) -> Load:
    """`in_one_kernel` says that attention takes memory in proportion to the tokens."""
    model, given = next(iter(setup.supports)), _tensors(step_pass.inputs)
    config = text_config(model)
    fields = step_pass.inputs | {
        f"inner {name}": own for name, own in (step_pass.inner.inputs if step_pass.inner else {}).items()
    }
    parts = {
        name: own if isinstance(own, Parts) else [own]
        for name, own in fields.items()
        if isinstance(own, Parts | torch.Tensor)
    }
    load = {"positions": step_pass.positions, "rows of ids": given["input_ids"].numel()}
    load |= {
        name: sum(map(torch.numel, own))
        for name, own in parts.items()
        if own[0].is_floating_point() and own[0].ndim > 1
    }
    if step_pass.targets:
        logits = len(step_pass.targets.labels)
        load |= {"logits": logits, "logits of a chunk": min(logits, step_pass.targets.host_positions)}
        if (layer := output_layer(model)) is not None:
            load[KNOWN_BYTES] = bytes_of_sums(layer, config.vocab_size, step_pass.targets)
    if step_pass.spans is None:
        return load | {"padded rows": 1, "scores": _scores(given["input_ids"], config)}
    if setup.mixers and not setup.state_kernels:
        load["mixed"] = sum(rows * width for rows, width in arrange_rows(step_pass.spans, setup.multiple)[1])
    if uses_flash_attention(config) or in_one_kernel:
        return load | {"keys": sum(step_pass.spans.key_lengths)}
    return load | _of_buckets(step_pass.spans, config)


def _of_buckets(spans: Spans, config: PretrainedConfig) -> dict[str, int]:
    """Scores count where they are made, or have a mask."""
    eager, width = attention_of(config) == "eager", getattr(config, "hidden_size", 0)
    everywhere = eager or spans.has_media or spans.longest > (getattr(config, "sliding_window", None) or spans.longest)
    groups, shapes, masked = arrange(spans, eager, width)
    load = {"queries": 0, "keys": 0, "scores": _scores_in_a_position(config) * spans.total}
    for group in groups:
        queries, keys = shapes[group].max(axis=0).tolist()
        load["queries"] += len(group) * queries
        load["keys"] += len(group) * keys
        load["scores"] += len(group) * queries * keys * bool(everywhere or masked[group[0]])
    return load


def _scores(rows: torch.Tensor, config: PretrainedConfig | None) -> int:
    return int(rows.numel() * (rows.shape[1] + _scores_in_a_position(config)))


def _scores_in_a_position(config: PretrainedConfig | None) -> int:
    """A position takes at least the memory of so many. Counting it among them tightens the bound for long samples."""
    heads = getattr(config, "num_attention_heads", None)
    heads = heads if isinstance(heads, int) and heads else 64
    return max(int(getattr(config, "hidden_size", 0)) // heads, 16)


def _tensors(inputs: Any) -> dict[str, torch.Tensor]:
    return (
        {name: value for name, value in inputs.items() if torch.is_tensor(value)} if isinstance(inputs, Mapping) else {}
    )
