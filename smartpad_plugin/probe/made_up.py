"""Samples for the probe: made-up ones, which are the same on every rank, and short cuts of real ones."""

from collections.abc import Sequence

import numpy as np
import torch

from ..arrays import ranges
from ..data.collation.fields import IGNORE_INDEX
from ..samples.samples import Samples

# A pair's loss is of a difference between sums over the answers, in which long answers would leave only rounding.
_ANSWER = 4
_COMMON_START = 3
_SHORTEST_CUT = 8


def made_up(lengths: Sequence[Sequence[int]], vocabulary: int, device: torch.device) -> Samples:
    """`lengths` has a line for each sample and a column for each of its rows. No token has a label."""
    sizes = np.array(lengths)
    starts = sizes.cumsum().reshape(sizes.shape) - sizes
    # Special tokens sit at either end of a vocabulary.
    drawn = np.random.default_rng(0).integers(vocabulary // 4, vocabulary // 2 + 1, sizes.sum())
    ids = torch.from_numpy(drawn)
    tokens = {"input_ids": ids, "labels": torch.full_like(ids, IGNORE_INDEX)}
    return Samples(tokens, starts, sizes, {}, [len(sizes)], np.ones(len(sizes), dtype=np.int64), device=device)


def cut_from(real: Samples, longest: int, room: int, media_tokens: Sequence[int]) -> Samples:
    """Three of the `real` samples as plain text on the CPU, of which the second is the longest.

    Each row keeps the stretch that ends at its last label. All begin as the first one does, so that they can share.
    As padded rows they take about `room` positions at most.
    """
    pairs, chosen = real.lengths.shape[1] == 2, [0, int(real.lengths[:, 0].argmax()), len(real.lengths) - 1]
    starts, whole = real.starts[chosen], real.lengths[chosen]
    longest = min(longest, max(room // whole.size, _SHORTEST_CUT))
    places = np.append(-1, np.flatnonzero(real.labelled))
    last = places[places.searchsorted(starts + whole) - 1]
    ends = np.where(last > starts, last + 1, starts + whole)
    wanted = np.minimum([[7, 11], [longest, 9], [13, 6]] if pairs else [[7], [longest], [13]], longest)
    lengths = np.minimum(wanted, ends - starts)
    sizes, begins = lengths.ravel(), lengths.cumsum().reshape(lengths.shape) - lengths
    source, common = ranges((ends - lengths).ravel(), sizes), np.arange(min(_COMMON_START, sizes.min() - 1))
    source[begins.reshape(-1, 1) + common] = starts[0, 0] + common
    tokens = {name: values[torch.from_numpy(source)] for name, values in real.tokens.items()}
    ids, is_media = tokens["input_ids"], torch.isin(tokens["input_ids"], torch.tensor(media_tokens, dtype=torch.long))
    ids[is_media] = ids[~is_media][0]
    prompts = np.maximum(sizes - _ANSWER if pairs else sizes // 3, 1)
    answered = torch.from_numpy(np.arange(len(ids)) >= np.repeat(begins.ravel() + prompts, sizes))
    known = {"labels": ids.where(answered, IGNORE_INDEX), "completion_mask": answered}
    tokens = {name: known.get(name, values).to(values.dtype) for name, values in tokens.items()}
    extras = {name: torch.zeros(len(lengths), dtype=values.dtype) for name, values in real.extras.items()}
    return Samples(tokens, begins, lengths, extras, [len(lengths)], np.ones(len(lengths)))
