"""Removes the padding within each call of a backbone. The caller gets rows back, as stock but for padded positions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from ..errors import SmartPadError
from ..passes.within_call import Call, flat_call, read_rows
from ..patching import Method, patch_attr, wrap_method
from ..private.of_torch import after_backward
from ..step.layout import StepLayout
from .flatten import FlatRow, flattening
from .hooks import has_unknown_hook
from .parts import uses_flash_attention
from .runner import ModelSetup

Tap = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Gets an output in rows, and which of its positions are real. Returns what the caller is to get."""

_READ = ("input_ids", "attention_mask", "position_ids")
_FOR_THE_LOSS = ("labels", "shift_labels")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_NEED_ROWS = ("use_cache", "output_attentions")


@dataclass
class Calls:
    setups: Sequence[ModelSetup]
    """One for the trained model, and one for any reference model."""
    layout: StepLayout
    takes_left: bool = True
    """Whether the models count a left-padded row's positions from its first column."""
    read_only_packages: Sequence[str] = ()
    last: Call | None = None
    """The call that is running or has just run, if it was flattened."""
    micro_batch: Any = None
    """The one whose loss is being computed, fetched to the CPU."""
    met_padding: bool = False
    distinct: float = 1.0
    """The least share of its tokens that a call with a gradient has computed, in this step."""
    is_probe: bool = False
    """The probe's calls are flattened even where that saves nothing, and are not counted."""
    _tap: Tap | None = None
    _takes_padding: bool = True
    _taken: dict[int, bool] = field(default_factory=dict)
    """For the length of each single row with a gradient, whether it was flat. Recomputed layers go by that length."""
    _in_backward: ExitStack = field(default_factory=ExitStack)
    _open: set[int] = field(default_factory=set)

    def __deepcopy__(self, _: Any) -> "Calls":
        """A loss may copy the model, and with it the hooks."""
        return self

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Around forward and backward passes."""
        self.distinct, self.last, self.micro_batch = 1.0, None, None
        with patch_attr(self, _taken={}):
            try:
                yield
            finally:
                self._close()

    @property
    def is_active(self) -> bool:
        return self._tap is not None

    @contextmanager
    def active(self, tap: Tap, takes_padding: bool = True, is_probe: bool = False) -> Iterator[None]:
        """Flatten the calls within the block. Without `takes_padding`, one that has any keeps its rows."""
        with ExitStack() as stack:
            stack.enter_context(patch_attr(self, _tap=tap, _takes_padding=takes_padding, is_probe=is_probe))
            for setup in self.setups:
                (model,) = setup.supports
                stack.enter_context(flattening(model.base_model, partial(self._row_of_call, setup)))
                if model.can_generate():
                    stack.enter_context(wrap_method(model, "generate", self._generate))
            yield

    def will_flatten(self, batch: Any) -> bool:
        """As far as a micro-batch's masks tell."""
        fields = batch.items() if isinstance(batch, Mapping) else ()
        masks = [(name, mask) for name, mask in fields if name.endswith("attention_mask") and mask is not None]
        found = (
            read_rows(mask, mask, batch.get(name.replace("attention_mask", "position_ids"))) if mask.ndim == 2 else None
            for name, mask in masks
        )
        return (
            self.is_active
            and self._takes_padding
            and all(own and (self.takes_left or not own.pads_left) for own in found)
        )

    def _generate(self, generate: Method, *args: Any, **kwargs: Any) -> Any:
        with patch_attr(self, _tap=None):
            return generate(*args, **kwargs)

    @contextmanager
    def _row_of_call(
        self, setup: ModelSetup, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Iterator[FlatRow | None]:
        (model,), ids = setup.supports, args[0] if args else kwargs.get("input_ids")
        # A hook that the loss has just put on a layer expects rows.
        is_plain = len(args) < 2 and not has_unknown_hook(model.base_model, self.read_only_packages)
        self.last = call = self._flat(model, ids, kwargs) if self._tap and is_plain else None
        if call is None:
            self._reserve_length(setup, ids)
            yield None
            return
        if torch.is_grad_enabled():
            self._taken[call.spans.total] = True
            self.distinct = min(self.distinct, 1 - call.shared / call.tokens)
        dropped = {name: None for name in _TOKEN_TYPES if name in kwargs}
        inner = replace(call.inner, inputs={**dropped, "use_cache": False, **call.inner.inputs})
        with setup.keeping_apart(call.spans):
            yield FlatRow(call.spans, inner, partial(self._tap_rows, setup, call))

    def _reserve_length(self, setup: ModelSetup, ids: Any) -> None:
        """For a call that keeps its rows. If it is recomputed, it must not be taken for a flat one."""
        is_single = torch.is_grad_enabled() and getattr(ids, "shape", ())[:-1] == (1,)
        is_taken = self._taken.setdefault(ids.shape[1] if is_single else 0, False)
        if is_taken and (uses_flash_attention(setup.configs[0]) or setup.mixers):
            raise SmartPadError(
                "a call of the model is as long as an earlier, flat one. Set `smartpad.batching: host`."
            )

    def _flat(self, model: PreTrainedModel, ids: Any, kwargs: Mapping[str, Any]) -> Call | None:
        if getattr(ids, "ndim", 0) != 2 or model.config.output_attentions or not all(map(_is_plain, kwargs.items())):
            return None
        if (rows := read_rows(ids, kwargs.get("attention_mask"), kwargs.get("position_ids"))) is None:
            return None
        is_taken = len(ids) == 1 and self._taken.get(ids.shape[1], False)
        call = flat_call(rows, self.layout, self._taken, is_taken or (self.is_probe and rows.has_padding))
        if call is None or (rows.pads_left and not self.takes_left):
            return None
        self.met_padding |= rows.has_padding
        return call if self._takes_padding or not rows.has_padding else None

    def _tap_rows(self, setup: ModelSetup, call: Call, rows: torch.Tensor) -> torch.Tensor:
        assert self._tap is not None
        if rows.requires_grad:
            rows.register_hook(lambda _: self._open_again(setup, call))
        return self._tap(rows, call.real.to(rows.device))

    def _open_again(self, setup: ModelSetup, call: Call) -> None:
        """Until this backward pass ends, since its checkpointed layers run again. Their masks are the first run's."""
        if not self._open:
            after_backward(self._close)
        if id(call) not in self._open:
            self._open.add(id(call))
            self._in_backward.enter_context(setup.keeping_apart(call.spans, makes_masks=False))

    def _close(self) -> None:
        self._in_backward.close()
        self._open.clear()


def _is_plain(argument: tuple[str, Any]) -> bool:
    """Whether the backbone would do the same with it for a flat row."""
    name, value = argument
    if value is None or name in (*_READ, *_FOR_THE_LOSS):
        return True
    if torch.is_tensor(value):
        return not value.any() if name in _TOKEN_TYPES else value.numel() == 1
    return isinstance(value, int | float | str) and not (value and name in _NEED_ROWS)
