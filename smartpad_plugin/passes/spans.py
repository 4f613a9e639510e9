"""The boundaries within a flattened row."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..device.copies import to_device
from ..samples.trie import Trie
from .buckets import Lookup


class Spans:
    """The samples of one row, and the padding after them, which counts as one more sequence.

    With a `trie`, a sample's span holds only what follows its shared start. Its keys are those of the whole sample.
    """

    def __init__(self, sample_lengths: list[int], padding: int, device: torch.device, trie: Trie | None = None) -> None:
        whole = np.array(sample_lengths)
        trie = trie or Trie.apart(len(whole))
        self.places = trie.places(whole)
        """For each sample, where its tokens are in the row."""
        self.forks = trie.saved > 0
        shared, whole = np.append(trie.shared, 0), np.append(whole[trie.order], padding)
        has_span = whole > shared  # A sample that repeats another has none.
        self.lengths: list[int] = (whole - shared)[has_span].tolist()
        self.key_lengths: list[int] = whole[has_span].tolist()
        self.total = sum(self.lengths)
        self.longest = max(self.key_lengths)
        self.device = device
        self.has_media = self.both_ways = False
        """Whether the row holds images or video, and whether their tokens attend to each other in both directions."""
        self.in_buckets = False
        """Whether any layer has attended in padded rows, for want of a kernel that takes the boundaries."""
        self.group: Any = None
        """The `SequenceGroup` whose ranks each hold a stretch of the row, under smartpad's Ulysses."""
        bounds = np.cumsum([0, *self.lengths])
        counted = np.arange(self.total) - np.repeat(bounds[:-1] - shared[has_span], self.lengths)
        self.positions = counted % max(sample_lengths)
        """The padding's stay below the longest sample's, lest they pass the model's table or switch RoPE's scaling."""
        self.keys = [self.places[sample] for sample in trie.order[has_span[:-1]]]
        """For each span but the padding's, where its keys are in the row."""
        self.paths = [self.places[sample] for sample in trie.leaves(np.array(sample_lengths))]
        """The places of each sample that is not the start of another, and then those of the padding."""
        self.paths += [np.arange(self.total - padding, self.total)] * (padding > 0)
        self._bounds = [Lookup(table.astype(np.int32)) for table in (bounds, np.cumsum([0, *self.key_lengths]))]
        self._gather = Lookup(np.concatenate([*self.keys, np.arange(self.total - padding, self.total)]))

    def is_row(self, rows: int, length: int) -> bool:
        """Whether states of this shape are the flat row, or this rank's stretch of it."""
        found = (rows, length) == (1, self.total // self.group.degree if self.group else self.total)
        if self.group and not found:  # Attention would take the stretch for a whole sequence.
            raise NotImplementedError("something changes the length of a rank's stretch within the model")
        return found

    @cached_property
    def position_ids(self) -> torch.Tensor:
        return to_device(self.positions[None], self.device)

    def cu_seq_lens(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Of the queries and of the keys."""
        return self._bounds[0].on(device), self._bounds[1].on(device)

    def gathered(self, states: torch.Tensor) -> torch.Tensor:
        """Keys or values as [1, heads, tokens, size], with those of each span's shared start before its own."""
        if not self.forks:
            return states
        by_token = states.transpose(1, 2).squeeze(0)
        picked = pick(by_token.flatten(1), self._gather.on(states.device))
        return picked.view(1, -1, *by_token.shape[1:]).transpose(1, 2)

    def flash_arguments(self, device: torch.device) -> dict[str, Any]:
        queries, keys = self.cu_seq_lens(device)
        longest = {"max_length_q": max(self.lengths), "max_length_k": self.longest}
        return {"cu_seq_lens_q": queries, "cu_seq_lens_k": keys, **longest}


def pick(lines: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Return `lines[index]`. The gradients of a repeated line add up in float32 at least, and in a fixed order."""
    return _Pick.apply(lines, index)


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lines: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        ctx.index, ctx.count = index, len(lines)
        return torch.nn.functional.embedding(index, lines)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        return torch.ops.aten.embedding_dense_backward(wide, ctx.index, ctx.count, -1, False).to(gradient.dtype), None
