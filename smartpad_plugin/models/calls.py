"""Removes the padding within each call of a backbone. The caller gets rows back, as stock but for padded positions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ..errors import SmartPadError
from ..hooktypes import ModelSupport
from ..seams import routed, swapped
from ..step.calls import Call, flat_call, read_rows
from ..step.layout import StepLayout
from .attention import attending_by_span
from .flatten import go_in, into_rows
from .mixers import find_mixers, in_rows
from .parts import text_config, unwrap_model

Tap = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Gets an output in rows, and which of its positions are real. Returns what the caller is to get."""

_READ = ("input_ids", "attention_mask", "position_ids")
_FOR_THE_LOSS = ("labels", "shift_labels")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_NEED_ROWS = ("use_cache", "output_attentions")


@dataclass
class Calls:
    """Of the trained model and any reference model. `varlen` allows PyTorch's variable-length kernel."""

    models: Sequence[Any]
    support_of: Callable[[Any], ModelSupport]
    layout: StepLayout
    varlen: bool
    takes_left: bool = True
    """Whether the models count a left-padded row's positions from its first column."""
    last: Call | None = None
    """The call that is running or has just run, if it was flattened."""
    met_padding: bool = False
    distinct: float = 1.0
    """The least share of its tokens that a call with a gradient has computed, since `installed`."""
    _tap: Tap | None = None
    _is_installed: bool = False
    _takes_padding: bool = True
    _insists: bool = False
    _open: dict[int, ExitStack] = field(default_factory=dict)
    """By their flat length, what the calls with a gradient have set up. A checkpointed layer needs it again."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Around forward and backward passes. Calls are flattened only while `active`."""
        self.distinct = 1.0
        models = () if self._is_installed else dict.fromkeys(map(unwrap_model, self.models))
        with ExitStack() as stack:
            stack.enter_context(swapped(self, _open={}, _tap=None, _is_installed=True))
            stack.callback(self._close)
            for model in models:
                running: list[ExitStack] = []
                before, after = partial(self._go_in, model, running), partial(self._come_out, running)
                stack.enter_context(model.base_model.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
                stack.enter_context(model.base_model.register_forward_hook(after, prepend=True, always_call=True))
                if model.can_generate():
                    stack.enter_context(routed(model, "generate", self._generate))
            yield

    @property
    def is_idle(self) -> bool:
        return self._tap is None

    def active(self, tap: Tap, takes_padding: bool = True, insists: bool = False) -> AbstractContextManager[None]:
        """Without `takes_padding`, a call that has any keeps its rows."""
        return swapped(self, _tap=tap, _takes_padding=takes_padding, _insists=insists)

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with swapped(self, _tap=None):
            return generate(*args, **kwargs)

    def _close(self) -> None:
        for stack in reversed(self._open.values()):
            stack.close()

    def _go_in(self, model: Any, running: list[ExitStack], backbone: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        ids: Any = args[0] if args else kwargs.get("input_ids")
        # Layers tell the calls that are open apart by their length.
        is_taken = torch.is_tensor(ids) and ids.shape[:-1] == (1,) and ids.shape[-1] in self._open
        self.last = call = self._flat(model, ids, kwargs, is_taken) if self._tap and len(args) < 2 else None
        if call is None:
            if is_taken:
                raise SmartPadError(
                    "a call of the model is as long as an earlier, flat one. Set `smartpad.batching: host`."
                )
            return None
        running.append(stack := ExitStack())
        stack.enter_context(attending_by_span([text_config(model)], call.spans, self.varlen))
        mixers = find_mixers(model, self.support_of(model).mixers)
        stack.enter_context(in_rows(mixers, call.spans.lengths, self.layout.rounding.kernel_multiple))
        given = {name: each for name, each in kwargs.items() if name not in _TOKEN_TYPES}
        return go_in(call.inner, call.spans, backbone, args, given | {"use_cache": False})

    def _flat(self, model: Any, ids: Any, kwargs: Mapping[str, Any], is_taken: bool) -> Call | None:
        if getattr(ids, "ndim", 0) != 2 or model.config.output_attentions or not all(map(_is_plain, kwargs.items())):
            return None
        if (rows := read_rows(ids, kwargs.get("attention_mask"), kwargs.get("position_ids"))) is None:
            return None
        if (call := flat_call(rows, self.layout, self._open, is_taken or (self._insists and rows.has_padding))) is None:
            return None
        if rows.pads_left and not self.takes_left:
            return None
        self.met_padding |= rows.has_padding
        return call if self._takes_padding or not rows.has_padding else None

    def _come_out(self, running: list[ExitStack], backbone: Any, args: Any, output: Any) -> Any:
        if not running:
            return None
        stack, call, tap = running.pop(), self.last, self._tap
        assert call and tap
        if torch.is_grad_enabled() and output is not None:
            self._open[call.spans.total] = stack
            self.distinct = min(self.distinct, 1 - call.shared / call.tokens)
        else:
            stack.close()
        return into_rows(output, call.inner, call.spans, lambda rows: tap(rows, call.real.to(rows.device)))


def _is_plain(argument: tuple[str, Any]) -> bool:
    """Whether the backbone would do the same with it for a flat row."""
    name, value = argument
    if value is None or name in (*_READ, *_FOR_THE_LOSS):
        return True
    if torch.is_tensor(value):
        return not value.any() if name in _TOKEN_TYPES else value.numel() == 1
    return isinstance(value, int | float | str) and not (value and name in _NEED_ROWS)
