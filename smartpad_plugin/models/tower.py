"""Runs a tower on a blank input in a pass that has nothing for it, where the run needs that.

Under ZeRO-3 and FSDP, all ranks have to gather its weights together. DDP waits for a gradient of each weight that
trains, and an optimizer decays a weight whose gradient is zero, but skips one that has none.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..private.of_torch import tree_leaves
from ..samples.media import Blanks
from .parts import is_sharded

# What the language model gets of the tower's output. Gemma 4 has the first as an attribute, and not as a key.
_FEATURES = ("pooler_output", "deepstack_features")


class Tower:
    """All of a model's backbone that is not its language model."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._backbone, self._decoder = model.base_model, model.get_decoder()
        of_text = set(self._decoder.parameters())
        self._weights = [weight for weight in self._backbone.parameters() if weight not in of_text]
        self._sharded = is_sharded(model)

    @contextmanager
    def without_types(self) -> Iterator[None]:
        """For a pass of plain text. Axolotl's trainer adds token types for Gemma 4, which then builds dense masks."""

        def drop(backbone: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, {name: value for name, value in kwargs.items() if name != "mm_token_type_ids"}

        with self._backbone.register_forward_pre_hook(drop, with_kwargs=True, prepend=True):
            yield

    @contextmanager
    def idling(self, blanks: Blanks) -> Iterator[None]:
        """It runs right before the language model, as on a rank that has a real image."""

        def add_nothing(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            states = kwargs["inputs_embeds"]
            for medium, inputs in blanks.items():
                output = getattr(self._backbone, f"get_{medium.name}_features")(**inputs, return_dict=True)
                features = tree_leaves([getattr(output, name, None) for name in _FEATURES])
                nothing = [feature.flatten()[:0].to(states) for feature in features if feature is not None]
                if not nothing:
                    raise NotImplementedError(f"the tower's {medium.name} features have no name that smartpad knows")
                states = states + torch.cat(nothing).sum()
            return args, {**kwargs, "inputs_embeds": states}

        needed, hook = self._sharded or any(weight.requires_grad for weight in self._weights), self._decoder
        with hook.register_forward_pre_hook(add_nothing, with_kwargs=True, prepend=True) if needed else nullcontext():
            yield
