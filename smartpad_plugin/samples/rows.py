"""Takes a step's samples out of the host's padded rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..data.collation.fields import fill_value
from .samples import FOR_THE_LOSS, OddRows, Samples, Unsuitable
from .sides import joined

_REQUIRED = {1: {"input_ids", "attention_mask", "labels"}, 2: {"input_ids", "attention_mask"}}
_PER_TOKEN = ("input_ids", *FOR_THE_LOSS)
_PER_PAIR = ("ref_chosen_logps", "ref_rejected_logps", "margin")


def take_samples(batches: Sequence[Any], rows_per_sample: int, token_fields: Sequence[str] = ()) -> Samples:
    """Raises Unsuitable unless the batches are padded rows of text. They have been fetched to the CPU.

    `token_fields` are the further per-token inputs that this model may get. The samples are weighed for a mean over
    each micro-batch's pairs.
    """
    batches = list(map(joined, batches)) if rows_per_sample == 2 else batches
    for batch in batches:
        _check_fields(batch, batches[0], rows_per_sample, token_fields)
    found = torch.cat([_row_lengths(batch) for batch in batches]).numpy()
    if (found <= 0).any():
        raise OddRows("the batches have empty rows, gaps in their mask, or labels that depend on padding")

    starts, lengths, row, offset = [], [], 0, 0
    for batch in batches:
        rows, width = batch["input_ids"].shape
        own = found[row : row + rows]
        begin = offset + np.arange(rows) * width
        # A batch of pairs holds all chosen rows, then all rejected ones.
        starts.append(begin.reshape(rows_per_sample, -1).T)
        lengths.append(own.reshape(rows_per_sample, -1).T)
        row, offset = row + rows, offset + rows * width

    def end_to_end(names: Sequence[str]) -> dict[str, torch.Tensor]:
        return {name: torch.cat([b[name].reshape(-1) for b in batches]) for name in names if name in batches[0]}

    sizes = [len(part) for part in lengths]
    tokens, per_pair = end_to_end((*_PER_TOKEN, *token_fields)), np.repeat(sizes, sizes)
    return Samples(tokens, np.concatenate(starts), np.concatenate(lengths), end_to_end(_PER_PAIR), sizes, per_pair)


def _check_fields(batch: Any, first: Any, rows_per_sample: int, token_fields: Sequence[str]) -> None:
    if not isinstance(batch, Mapping) or batch.keys() != first.keys():
        raise Unsuitable("the batches of one step differ in their fields")
    required = _REQUIRED[rows_per_sample]
    optional = {*_PER_TOKEN, *_PER_PAIR} if rows_per_sample == 2 else set(token_fields)
    if others := set(batch) - required - optional:
        raise Unsuitable(f"the batches hold more than plain text ({', '.join(sorted(others))})")
    if missing := required - set(batch):
        raise Unsuitable(f"the batches have no {' or '.join(sorted(missing))}")
    shape: tuple[int, ...] = getattr(batch["input_ids"], "shape", ())
    if len(shape) != 2 or shape[0] % rows_per_sample:
        raise Unsuitable("the batches are not rows of tokens")
    for name, value in batch.items():
        expected = (shape[0] // 2,) if name in _PER_PAIR else shape
        if not torch.is_tensor(value) or value.shape != expected:
            raise Unsuitable(f"`{name}` does not follow the rows of `input_ids`")


def _row_lengths(batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return each row's length, or 0 for a row whose padding matters."""
    mask = batch["attention_mask"]
    lengths = (mask != 0).sum(1, keepdim=True)
    real = torch.arange(mask.shape[1]) < lengths
    wrong = mask != real
    for name in FOR_THE_LOSS:
        if name in batch:
            wrong |= (batch[name] != fill_value(name, 0)) & ~real
    return torch.where(wrong.any(1), 0, lengths[:, 0])
