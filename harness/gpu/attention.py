"""The values of the four CUDA operators under SDPA and varlen attention, which a CPU does not have.

Each gives the output, or with an output's gradient the gradients of queries, keys and values. Torch's own code has
checked their arguments by then.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

# Of the efficient kernel's two causal masks.
_FROM_BOTTOM_RIGHT = 2


def flash(query: Tensor, key: Tensor, value: Tensor, grad_out: Tensor | None = None, **given: Any) -> list[Tensor]:
    if given["dropout_p"]:
        raise NotImplementedError("dropout in attention is not simulated")
    if given["cum_seq_q"] is None:
        sequences, join = [(row, row) for row in range(len(query))], torch.stack
    else:
        queries = _slices(given["cum_seq_q"], given["max_q"], len(query))
        keys = _slices(given["cum_seq_k"], given["max_k"], len(key))
        sequences, join = list(zip(queries, keys, strict=True)), torch.cat
    reach = given["window_size_left"], 0 if given["is_causal"] else given["window_size_right"]
    results = []
    for queries, keys in sequences:
        bias = _window(len(query[queries]), len(key[keys]), *reach, from_end=True)
        gradient = None if grad_out is None else grad_out[queries]
        results.append(_attend(query[queries], key[keys], value[keys], bias, given["scale"], gradient))
    return [join(parts) for parts in zip(*results, strict=True)]


def efficient(query: Tensor, key: Tensor, value: Tensor, grad_out_: Tensor | None = None, **given: Any) -> list[Tensor]:
    if given["dropout_p"] or given.get("bias_requires_grad") or given["cu_seqlens_q"] is not None:
        raise NotImplementedError("dropout, a bias that trains and bounds are not simulated in this kernel")
    causal = given["custom_mask_type"]
    window = _window(query.shape[1], key.shape[1], None, 0 if causal else None, from_end=causal == _FROM_BOTTOM_RIGHT)
    results = []
    for row in range(len(query)):
        bias = window if given["bias"] is None else window + given["bias"][row]
        gradient = None if grad_out_ is None else grad_out_[row]
        results.append(_attend(query[row], key[row], value[row], bias, given["scale"], gradient))
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


def _slices(bounds: Tensor, longest: int, tokens: int) -> list[slice]:
    lengths = bounds.diff()
    if bounds[0] != 0 or bounds[-1] != tokens or lengths.min() < 0 or lengths.max() > longest:
        raise RuntimeError("with these bounds the kernel would leave tokens out, or read beyond them")
    return [slice(start, end) for start, end in pairwise(bounds.tolist())]


def _window(queries: int, keys: int, left: int | None, right: int | None, from_end: bool) -> Tensor:
    """A bias under which a query sees so many keys to its `left` and `right`. None or -1 stands for all."""
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries if from_end else 0)
    bias = torch.zeros(queries, keys)
    for bound, distance in ((left, -ahead), (right, ahead)):
        if bound is not None and bound >= 0:
            bias.masked_fill_(distance > bound, -torch.inf)
    return bias


def _attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float | None, gradient: Tensor | None
) -> list[Tensor]:
    """Takes and returns [tokens, heads, size]."""
    groups, scale = query.shape[1] // key.shape[1], scale or query.shape[2] ** -0.5
    query = query.transpose(0, 1)
    key, value = (states.repeat_interleave(groups, 1).transpose(0, 1) for states in (key, value))
    scores = query @ key.mT * scale + bias
    weights = scores.softmax(-1).masked_fill_((scores == -torch.inf).all(-1, keepdim=True), 0)
    if gradient is None:
        return [(weights @ value).transpose(0, 1)]
    gradient = gradient.transpose(0, 1)
    to_weights = gradient @ value.mT
    to_scores = weights * (to_weights - (to_weights * weights).sum(-1, keepdim=True)) * scale
    by_group = (by_head.unflatten(0, (-1, groups)).sum(1) for by_head in (to_scores.mT @ query, weights.mT @ gradient))
    return [result.transpose(0, 1) for result in (to_scores @ key, *by_group)]
