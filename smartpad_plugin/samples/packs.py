"""Takes the samples out of packs: micro-batches whose rows hold several, with positions that restart at each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..arrays import Ints, ranges
from ..data.collation.fields import IGNORE_INDEX
from ..data.packing.collator import CUT_TOKENS
from ..errors import ConfigError
from .fetch import fetch
from .samples import OddRows, Samples, Unsuitable

Batch = Mapping[str, Any]

_LAYOUT = (
    "attention_mask",
    "position_ids",
    "seq_idx",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
)
# For each query of a dense mask. The second says whether it sees anything but the start of its own sample.
_SEES_ITSELF, _SEES_OTHERS = "sees itself", "sees others"
_QUERIES_AT_ONCE = 1024
_CONTRADICTION = "the fields of a pack contradict each other"


class Form(NamedTuple):
    """All about a pack's fields that may decide whether its samples see each other."""

    fields: tuple[str, ...]
    one_row: bool
    position_axes: tuple[int, ...]
    mask_type: str | None = None
    dense: bool = False
    """Whether the mask has a line for each query."""
    numbered: bool = False
    """Whether the mask numbers the samples."""
    masks_padding: bool = False

    def made_up(self, ids: torch.Tensor, lengths: Sequence[int]) -> dict[str, Any]:
        """A pack of these rows of `ids`, each with samples of these `lengths`, and then any masked padding."""
        rows, width = ids.shape
        bounds = [*lengths, width - sum(lengths)] if self.masks_padding else list(lengths)
        numbers = torch.repeat_interleave(torch.tensor(bounds)).repeat(rows, 1)
        real, positions = numbers < len(lengths), torch.cat([*map(torch.arange, bounds)])
        ends = torch.tensor([0, *bounds * rows]).cumsum(0, dtype=torch.int32)
        fields = {"position_ids": positions.repeat(*self.position_axes, rows, 1), "seq_idx": numbers.int()}
        fields |= {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends.clone()}
        if self.mask_type:
            kind, mask = getattr(torch, self.mask_type), (numbers + 1) * real if self.numbered else real
            if self.dense:
                mask = _block_causal(positions.repeat(rows, 1), 0, width)[:, None]
                mask = (
                    torch.where(mask, 0, torch.tensor(torch.finfo(kind).min, dtype=kind))
                    if kind.is_floating_point
                    else mask
                )
            fields["attention_mask"] = mask.to(kind)
        given = {name: fields[name].to(ids.device) if name in fields else max(bounds) for name in self.fields}
        return {"input_ids": ids, "labels": ids.where(real.to(ids.device), IGNORE_INDEX), **given}


def form_of(batch: Any) -> Form | None:
    """None for anything but a pack."""
    if not (isinstance(batch, Mapping) and all(map(torch.is_tensor, map(batch.get, ("input_ids", "position_ids"))))):
        return None
    fields, mask = tuple(name for name in _LAYOUT if batch.get(name) is not None), batch.get("attention_mask")
    form = Form(fields, len(batch["input_ids"]) == 1, tuple(batch["position_ids"].shape[:-2]))
    if not isinstance(mask, torch.Tensor):
        return form
    least, most = (1, 1) if mask.ndim == 4 else torch.stack(mask.long().aminmax()).tolist()
    kind = str(mask.dtype).removeprefix("torch.")
    return form._replace(mask_type=kind, dense=mask.ndim == 4, numbered=most > 1, masks_padding=least == 0)


def forms_of(batches: Sequence[Any]) -> list[Form | None]:
    """Waits for the device once, if any has a plain mask."""
    has_mask = any(
        getattr(batch.get("attention_mask"), "ndim", 0) == 2 for batch in batches if isinstance(batch, Mapping)
    )
    return list(map(form_of, fetch(batches)[0] if has_mask else batches))


def with_dense_mask_read(batch: Any) -> Any:
    """A dense mask is too large to fetch, so a pack gains what is read of it. This does not wait for the device."""
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if not isinstance(mask, torch.Tensor) or mask.ndim != 4 or not torch.is_tensor(batch.get("position_ids")):
        return batch
    (rows, _, queries, width), positions = mask.shape, batch["position_ids"]
    if positions.shape[-2:] != (rows, width) or queries != width:  # `PackReader.read` refuses it.
        return batch
    positions, wrong = positions.reshape(-1, rows, width)[0], []
    for start in range(0, width, _QUERIES_AT_ONCE):
        lines = slice(start, start + _QUERIES_AT_ONCE)
        wrong.append((_visible(mask[:, 0, lines]) != _block_causal(positions[:, lines], start, width)).any(-1))
    return {**batch, _SEES_ITSELF: _visible(mask[:, 0].diagonal(0, 1, 2)), _SEES_OTHERS: torch.cat(wrong, dim=1)}


class _Pack(NamedTuple):
    rows: dict[str, Any]
    """The batch as plain padded rows."""
    starts: Ints
    lengths: Ints
    boundary_tokens: int
    positions: Ints
    is_whole: bool
    """Whether the rows are its samples, although their positions restart."""


@dataclass(frozen=True)
class PackReader:
    pad_id: int
    apart: Mapping[Form, bool | str] | None = None
    """Whether the stock run keeps the samples of a form apart, or why that is unknown. None for smartpad's packs."""
    longest: int | None = None
    """Above this many tokens, a sample would meet something in the model that the rules have not looked at."""
    window: int | None = None
    """The model's sliding window, which a dense mask overrides."""

    def read(self, reader: Callable[[Sequence[Any]], Samples], batches: Sequence[Any]) -> Samples:
        """`reader` takes plain rows. The batches were fetched `with_dense_mask_read`. Raises Unsuitable."""
        forms = list(map(form_of, batches))
        if self.apart is None and None in forms:
            raise ConfigError(
                "a packed batch reached the model without its `position_ids`, so its samples would attend to each "
                "other. Something after the collator removes them: fix that, or remove `smartpad.packing`."
            )
        if None in forms:  # Such as the blocks of pretraining, in which a row is one sample.
            return self._within_reach(reader([_without_counts(batch) for batch in batches]))
        packs = [self._open(batch, form) for batch, form in zip(batches, forms, strict=True) if form]
        rows, padded_sizes = reader([pack.rows for pack in packs]), [pack.rows["input_ids"].numel() for pack in packs]
        if rows.media:
            raise Unsuitable("the packs hold images or video")
        starts = np.concatenate(
            [pack.starts + at for pack, at in zip(packs, np.cumsum([0, *padded_sizes]), strict=False)]
        )
        lengths, sizes = np.concatenate([pack.lengths for pack in packs]), [len(pack.starts) for pack in packs]
        source = ranges(starts, lengths)
        tokens = {name: values[torch.from_numpy(source)] for name, values in rows.tokens.items()}
        if any(pack.is_whole for pack in packs):
            positions = np.concatenate([pack.positions for pack in packs])[source]
            tokens["position_ids"] = torch.from_numpy(positions)
        begins, boundary_tokens = lengths.cumsum() - lengths, sum(pack.boundary_tokens for pack in packs)
        samples = Samples(tokens, begins[:, None], lengths[:, None], {}, sizes, np.repeat(sizes, sizes))
        return self._within_reach(
            replace(samples, blanks=rows.blanks, padded_sizes=padded_sizes, boundary_tokens=boundary_tokens)
        )

    def read_whole(self, reader: Callable[[Sequence[Any]], Samples], batches: Sequence[Any]) -> Samples:
        """Each row as it is, for a pass that keeps the pack's own fields. Raises Unsuitable."""
        (batch,) = batches
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if not isinstance(ids, torch.Tensor):
            return reader(batches)
        rows = reader([_as_rows(batch, torch.ones_like(ids))])
        return replace(rows, blanks={}, boundary_tokens=ids.numel() - int(real_by_id(batch, self.pad_id).sum()))

    def _within_reach(self, samples: Samples) -> Samples:
        if self.longest and samples.lengths.max() > self.longest:
            raise OddRows(
                f"a pack holds a sample of more than {self.longest} tokens, which this model treats otherwise"
            )
        return samples

    def _open(self, batch: Batch, form: Form) -> _Pack:
        apart = True if self.apart is None else self.apart.get(form, "the probe has not seen such a pack yet")
        if isinstance(apart, str):
            raise Unsuitable(apart)
        real, labelled, positions = self._tokens(batch, form)
        begins = real & (positions == 0)
        _check_bounds(batch, form, real, begins, positions)
        if form.dense and self.window and positions[real].max() >= self.window:
            raise OddRows("a sample is longer than the model's sliding window, which the host's dense mask overrides")
        is_whole = not apart and bool(begins[:, 1:].any())
        begins[:, 1:] &= apart
        starts = np.flatnonzero(begins)
        lengths = np.diff(np.append(0, real.cumsum())[starts], append=real.sum())
        # A label on a sample's first token is predicted from the sample before, which therefore gets that token too.
        boundary_tokens = np.append((labelled.ravel()[starts] & (starts % real.shape[1] > 0))[1:], False)
        rows = _as_rows(batch, torch.from_numpy(real).long())
        return _Pack(rows, starts, lengths + boundary_tokens, int(boundary_tokens.sum()), positions.ravel(), is_whole)

    def _tokens(self, batch: Batch, form: Form) -> tuple[NDArray[np.bool_], NDArray[np.bool_], Ints]:
        """Which are real and which have a label, and their positions. Hosts do not always mask a pack's padding."""
        ids, mask, given = batch["input_ids"], batch.get("attention_mask"), batch["position_ids"]
        shapes = {"labels": ids.shape, "position_ids": (*form.position_axes, *ids.shape), "seq_idx": ids.shape}
        shapes["attention_mask"] = (len(ids), 1, ids.shape[-1], ids.shape[-1]) if form.dense else ids.shape
        for name in sorted({"labels", *form.fields} & shapes.keys()):
            if ids.ndim != 2 or getattr(batch.get(name), "shape", None) != shapes[name]:
                raise Unsuitable(f"a pack's `{name}` does not follow the rows of `input_ids`")
        axes = given.reshape(-1, *ids.shape)
        shown = torch.ones_like(ids) if mask is None else batch[_SEES_ITSELF] if form.dense else mask
        found = (shown != 0, batch["labels"] != IGNORE_INDEX, ids == self.pad_id, (axes != axes[0]).any(0))
        table = torch.stack([axes[0].long(), *found]).numpy()
        visible, labelled, is_pad, differs = table[1:] != 0
        # Up to the last token that is no padding. A row that has none keeps its first.
        real = np.flip(np.flip(labelled | (visible & ~is_pad), 1).cumsum(1) > 0, 1).copy()
        real[:, 0] = True
        if (real & (differs | ~visible)).any():
            raise OddRows("a pack has gaps in its mask, labels on its padding, or positions that are not those of text")
        return real, labelled, table[0]


def real_by_id(batch: Batch, pad_id: int) -> torch.Tensor:
    """For each row, how many tokens come before the run of unlabelled pad ids at its end."""
    real: torch.Tensor = batch["input_ids"] != pad_id
    if getattr(batch.get("labels"), "shape", None) == real.shape:
        real |= batch["labels"] != IGNORE_INDEX
    return real.flip(-1).cumsum(-1).count_nonzero(-1)


def _as_rows(batch: Batch, mask: torch.Tensor) -> dict[str, Any]:
    dropped = (*_LAYOUT, _SEES_ITSELF, _SEES_OTHERS, CUT_TOKENS)
    return {name: value for name, value in batch.items() if name not in dropped} | {"attention_mask": mask}


def _without_counts(batch: Any) -> Any:
    is_counted = isinstance(batch, Mapping) and CUT_TOKENS in batch
    return {name: value for name, value in batch.items() if name != CUT_TOKENS} if is_counted else batch


def _check_bounds(
    batch: Batch, form: Form, real: NDArray[np.bool_], begins: NDArray[np.bool_], positions: Ints
) -> None:
    columns = np.arange(real.shape[1])
    counted = columns - np.maximum.accumulate(columns * begins, axis=1)
    if ((positions != counted) & real).any():
        raise OddRows("a pack's positions do not count from 0 in each sample")
    for name in form.fields:
        given, agrees = batch[name], True
        if name == "seq_idx" or (name == "attention_mask" and form.numbered):
            agrees = np.array_equal((np.diff(given.numpy(), prepend=-1) != 0) & real, begins)
        elif name.startswith("cu_seq_lens"):
            agrees = np.array_equal(np.isin(np.arange(real.size), given.numpy()) & real.ravel(), begins.ravel())
        elif name.startswith("max_length"):
            agrees = given > positions[real].max()
        elif name == "attention_mask" and form.dense:
            agrees = not (batch[_SEES_OTHERS].numpy() & real).any()
        if not agrees:
            raise OddRows(f"{_CONTRADICTION}: `{name}` has other samples than `position_ids`")


def _block_causal(positions: torch.Tensor, start: int, width: int) -> torch.Tensor:
    """Which keys the queries see that have these `positions`, and begin at column `start`."""
    keys = torch.arange(width, device=positions.device)
    queries = keys[start : start + positions.shape[1], None]
    return (keys <= queries) & (keys >= queries - positions[..., None])


def _visible(mask: torch.Tensor) -> torch.Tensor:
    return mask == 0 if mask.is_floating_point() else mask != 0
