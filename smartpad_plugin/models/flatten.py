"""Runs models on a flattened pass."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from ..step.spans import Spans
from .attention import attending_by_span
from .parts import text_config, unwrap_model, uses_flash_attention, with_hidden_states


class Flattener:
    def __init__(self, models: Sequence[Any], varlen: bool) -> None:
        self._backbones = list(dict.fromkeys(unwrap_model(model).base_model for model in models))
        self._configs = [text_config(model) for model in models]
        self._varlen = varlen

    @contextmanager
    def flattened(self, inputs: dict[str, Any], spans: Spans) -> Iterator[None]:
        """Changes `inputs` where attention takes its boundaries as arguments."""
        with ExitStack() as stack:
            stack.enter_context(attending_by_span(self._configs, spans, self._varlen))
            if "position_ids" in inputs:
                _add_boundaries(inputs, spans, self._configs[0])
            else:
                self._flatten_backbones(stack, inputs["input_ids"].shape, spans)
            yield

    def _flatten_backbones(self, stack: ExitStack, shape: tuple[int, int], spans: Spans) -> None:
        """Losses over pairs need rows, so only the layers see one row; the head gets the rows back."""
        real = np.flatnonzero(np.arange(shape[1]) < np.array(spans.sample_lengths)[:, None])
        index = torch.from_numpy(real).to(spans.device, non_blocking=True)
        for backbone in self._backbones:
            before, after = partial(_unpad, shape, index, spans), partial(_repad, shape, index)
            stack.enter_context(backbone.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
            stack.enter_context(backbone.register_forward_hook(after, prepend=True))


def _add_boundaries(inputs: dict[str, Any], spans: Spans, config: Any) -> None:
    if uses_flash_attention(config):
        # Given a mask, FlashAttention would take the whole row for one sample.
        del inputs["attention_mask"]
        inputs.update(spans.flash_arguments())


def _unpad(
    shape: tuple[int, int],
    index: torch.Tensor,
    spans: Spans,
    backbone: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    ids = args[0] if args else kwargs.get("input_ids")
    if len(args) > 1 or ids is None or ids.shape != shape:
        raise NotImplementedError("the model does not hand its rows of ids to its layers as they are")
    padding = (0, spans.total - len(index))
    inputs = {
        **kwargs,
        # The tail repeats the first token, for the reason that `build_pass` gives.
        "input_ids": ids.reshape(-1)[torch.nn.functional.pad(index, padding)][None],
        "attention_mask": torch.nn.functional.pad(torch.ones_like(index), padding)[None],
        "position_ids": spans.position_ids,
    }
    _add_boundaries(inputs, spans, backbone.config.get_text_config())
    return (), inputs


def _repad(shape: tuple[int, int], index: torch.Tensor, backbone: Any, args: Any, output: Any) -> Any:
    flat = output[0][0, : len(index)]
    rows = flat.new_zeros(shape[0] * shape[1], flat.shape[-1]).index_copy_(0, index.to(flat.device), flat)
    return with_hidden_states(output, rows.view(*shape, -1))
