"""The hook that hands a backbone's layers one flat row, and hands its caller back a state for each position."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PretrainedConfig

from ..passes.build import BackboneInputs
from ..passes.spans import Spans, pick
from ..private.of_torch import tree_map_only
from .attention.ulysses import whole_row
from .parts import text_config, unwrap_model, uses_flash_attention, with_hidden_states

NOT_AS_THEY_ARE = "the model does not hand its rows of ids to its layers as they are"


class FlatRow(NamedTuple):
    spans: Spans
    inner: BackboneInputs | None
    """None if the caller has the flat row itself."""
    tap: Callable[[Tensor], Tensor] | None = None
    """Gets each output in rows, and returns what the caller is to get. Without it, that gets only the last states."""


RowOfCall = Callable[[tuple[Any, ...], dict[str, Any]], AbstractContextManager[FlatRow | None]]
"""Gets the arguments of a call. Gives the block within which it runs, and its flat row, or None to leave it alone."""


@contextmanager
def flattening(backbone: nn.Module, row_of_call: RowOfCall) -> Iterator[None]:
    running: list[tuple[FlatRow | None, ExitStack]] = []

    def go_in(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        block = ExitStack()
        row = block.enter_context(row_of_call(args, kwargs))
        running.append((row, block))
        return None if row is None else _flat_arguments(row, backbone, args, kwargs)

    def come_out(_: Any, args: Any, output: Any) -> Any:
        if not running:
            return None
        row, block = running.pop()
        block.close()
        return None if row is None or output is None else _into_rows(row, output)

    try:
        with (
            backbone.register_forward_pre_hook(go_in, with_kwargs=True, prepend=True),
            backbone.register_forward_hook(come_out, prepend=True, always_call=True),
        ):
            yield
    finally:
        while running:  # After Ctrl-C, torch calls no hook.
            running.pop()[1].close()


def add_boundaries(inputs: dict[str, Any], spans: Spans, config: PretrainedConfig) -> None:
    """FlashAttention takes them as arguments."""
    if uses_flash_attention(config):
        del inputs["attention_mask"]  # Given a mask, it would take the whole row for one sample.
        if not spans.has_media:  # A vision tower would get these too, and has its own.
            inputs.update(spans.flash_arguments(spans.device))


def _flat_arguments(
    row: FlatRow, backbone: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    ids = args[0] if args else kwargs.get("input_ids")
    if row.inner is None:
        if ids is not None and ids.shape[-1] < row.spans.total:
            raise NotImplementedError("your code cuts smartpad's flat row. Remove the cut, or `smartpad.packing`")
        return args, kwargs
    makes_logits = hasattr(backbone, "lm_head") or unwrap_model(backbone).can_generate()
    if len(args) > 1 or ids is None or ids.shape != row.inner.places.shape or makes_logits:
        raise NotImplementedError(NOT_AS_THEY_ARE)
    inputs = {**kwargs, **row.inner.inputs}
    add_boundaries(inputs, row.spans, text_config(backbone))
    return (), inputs


def _into_rows(row: FlatRow, output: Any) -> Any:
    """Each of a backbone's outputs that runs along the flat row. A router's logits may lack the axis of rows."""
    spans, inner, tap = row
    if inner is None:
        return output
    if tap is None:
        flat = whole_row(spans.group, output[0].squeeze(0)) if spans.group else output[0].squeeze(0)
        output = with_hidden_states(output, flat[None])
    done: dict[int, Tensor] = {}

    def convert(value: Tensor) -> Tensor:
        has_row = value.ndim > 2 and value.shape[:2] == (1, spans.total)
        if id(value) not in done and (has_row or (value.ndim == 2 and len(value) == spans.total)):
            rows = pick(value.reshape(spans.total, -1), inner.places.to(value.device))
            rows = tap(rows) if tap else rows
            done[id(value)] = rows.unflatten(-1, value.shape[2:]) if has_row else rows.flatten(0, 1)
        return done.get(id(value), value)

    return tree_map_only(Tensor, convert, output)
