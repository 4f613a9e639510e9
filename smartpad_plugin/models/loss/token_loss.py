"""Gives each label its weight in a loss that the trainer computes from the logits, such as DFT or label smoothing."""

from collections.abc import Callable
from typing import Any, cast

import torch
from transformers.modeling_outputs import CausalLMOutput

from ...data.collation.fields import IGNORE_INDEX
from ...passes.build import Targets


def weighted(
    loss_of: Callable[..., torch.Tensor], targets: Targets, labelled_only: bool, outputs: Any, _: Any, **options: Any
) -> torch.Tensor:
    """Stands in for `loss_of`, which gets each run of labels that weigh alike as a row, and returns its mean.

    With `labelled_only`, the model has made logits for the targets alone.
    """
    logits = outputs["logits"].flatten(0, 1)
    own = targets.to(logits.device)
    logits = logits[: own.count] if labelled_only else logits.index_select(0, own.positions[: own.count])
    weights, counts = (
        table.tolist() for table in own.weights[: own.count].cpu().unique_consecutive(return_counts=True)
    )
    options.pop("num_items_in_batch", None)
    total = logits[:0].float().sum()
    for weight, part, labels in zip(weights, logits.split(counts), own.labels[: own.count].split(counts), strict=True):
        # It shifts the labels by one position.
        row = CausalLMOutput(logits=cast(torch.FloatTensor, torch.nn.functional.pad(part, (0, 0, 0, 1))[None]))
        mean = loss_of(row, torch.nn.functional.pad(labels, (1, 0), value=IGNORE_INDEX)[None], **options)
        total = total + mean * (weight * len(labels))
    return total
