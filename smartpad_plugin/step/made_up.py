"""Samples for the probe, which are the same on every rank."""

from collections.abc import Sequence

import numpy as np
import torch

from ..data.collation.fields import IGNORE_INDEX
from .samples import Samples

# A pair's loss is of a difference between sums over the answers, in which long answers would leave only rounding.
_ANSWER = 4
_COMMON_START = 3


def made_up(lengths: Sequence[Sequence[int]], vocabulary: int, device: torch.device) -> Samples:
    """`lengths` has a line for each sample and a column for each of its rows. No token has a label."""
    sizes = np.array(lengths)
    starts = sizes.cumsum().reshape(sizes.shape) - sizes
    # Special tokens sit at either end of a vocabulary.
    drawn = np.random.default_rng(0).integers(vocabulary // 4, vocabulary // 2 + 1, sizes.sum())
    ids = torch.from_numpy(drawn).to(device)
    tokens = {"input_ids": ids, "labels": torch.full_like(ids, IGNORE_INDEX)}
    return Samples(tokens, starts, sizes, {}, [len(sizes)], np.ones(len(sizes), dtype=np.int64))


def made_up_like(real: Samples, longest: int, vocabulary: int) -> Samples:
    """Three samples with the fields of `real`, of which the second is long. All rows begin alike."""
    pairs = real.lengths.shape[1] == 2
    lengths = np.minimum([[7, 11], [longest, 9], [13, 6]] if pairs else [[7], [longest], [13]], longest)
    samples = made_up(lengths.tolist(), vocabulary, real.tokens["input_ids"].device)
    ids, sizes = samples.tokens["input_ids"], lengths.ravel()
    start = np.arange(min(_COMMON_START, sizes.min() - 1))
    ids[samples.starts.reshape(-1, 1) + start] = ids[start]
    prompts = np.maximum(sizes - _ANSWER if pairs else sizes // 3, 1)
    answered = torch.from_numpy(np.arange(len(ids)) >= np.repeat(samples.starts.ravel() + prompts, sizes)).to(
        ids.device
    )
    known = {"input_ids": ids, "labels": ids.where(answered, IGNORE_INDEX), "completion_mask": answered}
    tokens = {name: known.get(name, torch.zeros_like(ids)).to(each.dtype) for name, each in real.tokens.items()}
    extras = {name: each.new_zeros(len(lengths)) for name, each in real.extras.items()}
    return Samples(tokens, samples.starts, samples.lengths, extras, samples.sizes, samples.denominators)
