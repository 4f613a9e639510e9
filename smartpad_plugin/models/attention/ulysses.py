"""Runs the layers on one rank's stretch of a flat row. Around attention, DeepSpeed's exchange trades it for heads."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...passes.shards import SequenceGroup
from ..parts import in_groups_of
from .heads import assign_heads

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes [1, heads, tokens, size], and returns [1, tokens, heads, size]."""


def start_deepspeed() -> None:
    """Its exchange needs its own wrapper of torch's process group, also in a run that DeepSpeed does not drive."""
    import deepspeed

    deepspeed.init_distributed(dist.get_backend())


def attend_across(
    group: SequenceGroup, module: nn.Module, attend: Attend, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """`attend` gets the whole row, for this rank's share of the heads. Collective."""
    from deepspeed.sequence.layer import DistributedAttention

    local, queries, keys, kept = _dealt(query.shape[1], key.shape[1], group.degree, query.device)

    def on_own_heads(*states: Tensor) -> Tensor:
        with in_groups_of(module, local):
            return attend(*(state.transpose(1, 2) for state in states))

    given = (_heads(state.transpose(1, 2), index) for state, index in ((query, queries), (key, keys), (value, keys)))
    return _heads(DistributedAttention(on_own_heads, group.ranks)(*given, 0), kept)


def whole_row(group: SequenceGroup, own: Tensor) -> Tensor:
    """Joins the ranks' stretches of [tokens, size]. Collective, also in the backward pass."""
    return _Joined.apply(own, group)


@cache
def _dealt(heads: int, kv_heads: int, degree: int, device: torch.device) -> tuple[Any, ...]:
    assigned = assign_heads(heads, kv_heads, degree)
    return assigned.group, *(
        torch.from_numpy(table).to(device) for table in (assigned.queries, assigned.keys, assigned.kept)
    )


def _heads(states: Tensor, index: Tensor) -> Tensor:
    return states if len(index) == states.shape[2] else states.index_select(2, index)


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: SequenceGroup) -> Tensor:
        ctx.group, whole = group, own.new_empty(group.degree, *own.shape)
        dist.all_gather(list(whole), own.contiguous(), group=group.ranks)
        return whole.flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        parts = torch.empty_like(gradient, memory_format=torch.contiguous_format)
        dist.all_to_all_single(parts, gradient.contiguous(), group=ctx.group.ranks)
        return parts.unflatten(0, (ctx.group.degree, -1)).sum(0), None
