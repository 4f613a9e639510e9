"""Counts the tokens that a trainer's model trains on. The sums stay on the device until they are asked for."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..config.facts import RunFacts
from ..data.collation.fields import IGNORE_INDEX
from ..data.packing.collator import CUT_TOKENS
from ..device.copies import to_device
from ..models.calls import Calls
from ..models.parts import find_model
from ..passes.build import AnyPass, Pass
from ..passes.within_call import Call
from ..planning.rounding import round_up
from ..protocols import Trainer
from ..report.counts import Counts
from ..samples.fetch import fetch
from ..samples.packs import real_by_id
from ..samples.sides import joined

_SUMS = (
    "real",
    "supervised",
    "positions",
    "cut",
    "shared",
    "passes",
    "stock_passes",
    "stock_positions",
    "recomputed",
    "retries",
    "logits",
)

Tally = dict[str, Any]
"""Numbers by those names, some of them as tensors."""


class TokenCounter:
    """A pass knows its counts. A micro-batch of the host's is counted at the layers' input, which is after any
    flattening or padding that the trainer does by itself.
    """

    def __init__(self, trainer: Trainer, pad_id: int, compiled: bool) -> None:
        self._trainer = trainer
        self._pad_id = pad_id
        self._compiled = compiled
        self._sums: Tally = {}
        self._total = Counts()

    def total(self) -> Counts:
        """Return what all ranks have counted so far. Collective, and waits for the device."""
        sums, self._sums = self._sums, {}
        totals = [int(number) for number in fetch([], [sums.get(name, 0) for name in _SUMS])[1]]
        if dist.is_available() and dist.is_initialized():
            summed = to_device(torch.tensor(totals), self._trainer.args.device)
            dist.all_reduce(summed)
            totals = (summed // self._trainer.get_tp_size()).tolist()  # Tensor-parallel ranks all get the same batch.
        real, supervised, positions, cut, shared, passes, *stock = totals
        self._total += Counts(real, supervised, positions - real + shared, cut, shared, passes, positions, *stock)
        return self._total

    def add(self, tally: Tally) -> None:
        _add(self._sums, **tally)

    @contextmanager
    def counting_stock(self, facts: RunFacts, as_given: bool, inputs: Any) -> Iterator[None]:
        """The stock host pads each micro-batch to its longest row and to its multiple, unless it is `as_given`."""
        given = dict(joined(inputs)) if isinstance(inputs, Mapping) and not facts.sharding.in_effect else {}
        before = self._in_rows()
        yield
        ids: Any = given.get("input_ids")
        mask: Any = given.get("attention_mask")
        if torch.is_tensor(ids) and (as_given or facts.host_packs):
            longest: Any = real_by_id(given, self._pad_id).max()
            positions = ids.numel() if as_given else len(ids) * round_up(longest, facts.stock_multiple)
        elif getattr(mask, "ndim", 0) == 2 and not as_given:
            if "pixel_values" in given or "input_features" in given:  # A blank one is masked, and takes room.
                mask = (mask != 0) | (ids != self._pad_id)
            positions = len(mask) * round_up(mask.count_nonzero(1).max(), facts.stock_multiple)
        else:
            positions = self._in_rows() - before
        _add(self._sums, stock_passes=1, stock_positions=positions)

    def take_cuts(self, inputs: Any) -> None:
        """A pack says how many of its tokens were cut, in a field that is not for the model."""
        if isinstance(inputs, dict) and CUT_TOKENS in inputs:
            _add(self._sums, cut=inputs.pop(CUT_TOKENS).sum())

    @contextmanager
    def counting(self, step_pass: AnyPass, calls: Calls | None = None, skips: bool = False) -> Iterator[Tally]:
        """Around a pass. What it yields is complete afterwards, and counts once it is added.

        If the pass `skips`, its output layer gets only the labels, or the answers of pairs.
        """
        if isinstance(step_pass, Pass):
            yield _of_pass(step_pass, skips)
            return
        given = dict(step_pass.inputs) if isinstance(step_pass.inputs, Mapping) else {}  # Some trainers pop the labels.
        seen: list[Mapping[str, Any] | Call] = []

        def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            if torch.is_grad_enabled() and not (calls and calls.is_probe):
                seen.append((calls and calls.last) or ({**kwargs, "input_ids": args[0]} if args else kwargs))

        tally: Tally = {}
        with ExitStack() as stack:
            if not self._compiled and (own := find_model(self._trainer.model)) and not own.config.is_encoder_decoder:
                stack.enter_context(own.base_model.register_forward_hook(note, with_kwargs=True))
            yield tally
        for call in seen or [given]:
            _add(tally, **self._of_call(call, given))
        _add(tally, supervised=_supervised(given), passes=1)
        _add(tally, logits=tally["supervised"] if skips else tally.get("positions", 0) + tally.get("spared", 0))

    def _of_call(self, seen: Mapping[str, Any] | Call, given: Mapping[str, Any]) -> Tally:
        if isinstance(seen, Call):
            spared = seen.real.numel() - seen.spans.total
            return {"real": seen.tokens, "shared": seen.shared, "positions": seen.spans.total, "spared": spared}
        tokens: Any = seen.get("input_ids") if seen.get("input_ids") is not None else seen.get("inputs_embeds")
        if not (torch.is_tensor(tokens) and tokens.ndim >= 2):
            return {}
        positions = tokens.shape[0] * tokens.shape[1]
        return {"real": self._real(seen, given, positions), "positions": positions}

    def _in_rows(self) -> Any:
        """The positions so far, as they were before any call was flattened."""
        return self._sums.get("positions", 0) + self._sums.get("spared", 0)

    def _real(self, seen: Mapping[str, Any], given: Mapping[str, Any], positions: int) -> Any:
        masks: Any = (batch.get("attention_mask") for batch in (seen, given))
        mask = next((mask for mask in masks if torch.is_tensor(mask) and mask.ndim == 2), None)
        if mask is None:
            return self._real_by_id(given, positions)
        if "position_ids" in given and "labels" in given:  # A host's packer may not mask its padding.
            return mask.count_nonzero().clamp_max(self._real_by_id(given, positions))
        return mask.count_nonzero()

    def _real_by_id(self, batch: Mapping[str, Any], positions: int) -> Any:
        ids: Any = batch.get("input_ids")
        return real_by_id(batch, self._pad_id).sum() if torch.is_tensor(ids) and ids.numel() == positions else positions


def _add(tally: Tally, **amounts: Any) -> None:
    for name, amount in amounts.items():
        tally[name] = tally.get(name, 0) + amount


def _of_pass(step_pass: Pass, skips: bool) -> Tally:
    tally = {"passes": 1, "real": -step_pass.boundary_tokens}
    if not (step_pass.group and step_pass.group.rank):  # One rank counts for a group.
        _add(tally, real=step_pass.real_tokens, supervised=step_pass.labels)
        _add(tally, shared=step_pass.shared_tokens, positions=step_pass.positions)
        if step_pass.withheld_tokens:
            _add(tally, logits=step_pass.inputs["input_ids"].numel())
        else:
            _add(tally, logits=step_pass.labels if skips else step_pass.positions + step_pass.shared_tokens)
    return tally


def _supervised(batch: Mapping[str, Any]) -> Any:
    if "shift_labels" in batch:
        return (batch["shift_labels"] != IGNORE_INDEX).sum()
    if "completion_mask" in batch:
        return batch["completion_mask"].count_nonzero()
    labels: Any = map(batch.get, ("labels", "chosen_labels", "rejected_labels", "completion_labels"))
    # A row's first token has nothing to be predicted from.
    found = [(rows[:, 1:] != IGNORE_INDEX).sum() for rows in labels if getattr(rows, "ndim", 0) == 2]
    if not found and "prompt_input_ids" in batch:
        found = [batch[name].sum() for name in ("chosen_attention_mask", "rejected_attention_mask") if name in batch]
    return sum(found)
