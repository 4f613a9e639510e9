"""Runs models on a flattened pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from ..passes.build import BackboneInputs
from ..passes.spans import Spans, pick
from ..private.of_torch import tree_map_only
from .attention.interface import attending_by_span
from .attention.ulysses import whole_row
from .parts import text_config, unwrap_model, uses_flash_attention, with_hidden_states


class Flattener:
    def __init__(self, models: Sequence[Any], varlen: bool) -> None:
        self._backbones = list(dict.fromkeys(unwrap_model(model).base_model for model in models))
        self._configs = [text_config(model) for model in models]
        self._varlen = varlen

    @contextmanager
    def flattened(self, inputs: dict[str, Any], spans: Spans, inner: BackboneInputs | None) -> Iterator[Any]:
        """Changes `inputs` where attention takes its boundaries as arguments.

        With `inner`, only the layers get the flat row. What follows them gets a state for each position of `inputs`.
        """
        with ExitStack() as stack:
            linear = stack.enter_context(attending_by_span(self._configs, spans, self._varlen))
            if inner is None:
                _add_boundaries(inputs, spans, self._configs[0])
                stack.enter_context(
                    self._backbones[0].register_forward_pre_hook(partial(_whole, spans), with_kwargs=True)
                )
            else:
                for backbone in self._backbones:
                    before, after = partial(go_in, inner, spans), partial(_come_out, inner, spans)
                    stack.enter_context(backbone.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
                    stack.enter_context(backbone.register_forward_hook(after, prepend=True))
            yield linear


def _add_boundaries(inputs: dict[str, Any], spans: Spans, config: Any) -> None:
    if uses_flash_attention(config):
        # Given a mask, FlashAttention would take the whole row for one sample.
        del inputs["attention_mask"]
        # A vision tower would get these too, and has its own.
        inputs.update({} if spans.has_media else spans.flash_arguments(spans.device))


def _whole(spans: Spans, backbone: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (ids := args[0] if args else kwargs.get("input_ids")) is not None and ids.shape[-1] < spans.total:
        raise NotImplementedError("your code cuts smartpad's flat row. Remove the cut, or `smartpad.packing`")


def go_in(
    inner: BackboneInputs, spans: Spans, backbone: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    ids = args[0] if args else kwargs.get("input_ids")
    makes_logits = hasattr(backbone, "lm_head") or backbone.can_generate()
    if len(args) > 1 or ids is None or ids.shape != inner.places.shape or makes_logits:
        raise NotImplementedError("the model does not hand its rows of ids to its layers as they are")
    inputs = {**kwargs, **inner.inputs}
    _add_boundaries(inputs, spans, backbone.config.get_text_config())
    return (), inputs


def _come_out(inner: BackboneInputs, spans: Spans, backbone: Any, args: Any, output: Any) -> Any:
    flat = whole_row(spans.group, output[0].squeeze(0)) if spans.group else output[0].squeeze(0)
    return into_rows(with_hidden_states(output, flat[None]), inner, spans, lambda rows: rows)


def into_rows(output: Any, inner: BackboneInputs, spans: Spans, then: Callable[[Tensor], Tensor]) -> Any:
    """Each of a backbone's outputs that runs along the flat row. A router's logits may lack the axis of rows."""
    done: dict[int, Tensor] = {}

    def convert(value: Tensor) -> Tensor:
        has_row = value.ndim > 2 and value.shape[:2] == (1, spans.total)
        if id(value) not in done and (has_row or (value.ndim == 2 and len(value) == spans.total)):
            rows = then(pick(value.reshape(spans.total, -1), inner.places.to(value.device)))
            done[id(value)] = rows.unflatten(-1, value.shape[2:]) if has_row else rows.flatten(0, 1)
        return done.get(id(value), value)

    return tree_map_only(Tensor, convert, output)
