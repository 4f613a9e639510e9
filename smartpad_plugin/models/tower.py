"""Runs a vision tower on a blank image in a pass of plain text, where the run needs that.

Under ZeRO-3 and FSDP, all ranks have to gather its weights together. DDP waits for a gradient of each weight that
trains, and an optimizer decays a weight whose gradient is zero, but skips one that has none.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .parts import is_sharded

# What the language model gets of the tower's output.
_FEATURES = ("pooler_output", "deepstack_features")


class Tower:
    """All of a model's backbone that is not its language model."""

    def __init__(self, model: Any) -> None:
        self._backbone = model.base_model
        of_text = set(model.get_decoder().parameters())
        self._weights = [weight for weight in self._backbone.parameters() if weight not in of_text]
        self._sharded = is_sharded(model)

    @contextmanager
    def idling(self, image: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """It runs right after the embedding, as on a rank that has a real image."""

        def add_nothing(embedding: Any, args: Any, states: torch.Tensor) -> torch.Tensor:
            output = self._backbone.get_image_features(**image, return_dict=True)
            features = tree_leaves([output[name] for name in _FEATURES if name in output])
            return states + torch.cat([each.flatten()[:0].to(states) for each in features]).sum()

        needed = self._sharded or any(weight.requires_grad for weight in self._weights)
        with self._backbone.get_input_embeddings().register_forward_hook(add_nothing) if needed else nullcontext():
            yield
