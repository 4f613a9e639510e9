"""The built-in answer to `smartpad_build_collator`, and the pieces that adapters build theirs from."""

from collections.abc import Callable
from typing import Any

from ...hookspecs import hookimpl
from ...patching import class_name
from ...planning.plan import Plan
from .fields import IGNORE_INDEX
from .labels import label_every_real_token, pads_with_eos
from .multiple import Collator, with_multiple

# Exact classes only: a subclass may do anything.
_PLAIN = (
    "transformers.data.data_collator.DataCollatorForSeq2Seq",
    "transformers.data.data_collator.DataCollatorWithPadding",
)
_LANGUAGE_MODELLING = "transformers.data.data_collator.DataCollatorForLanguageModeling"


@hookimpl(trylast=True)
def smartpad_build_collator(collator: Collator, tokenizer: Any, plan: Plan) -> Collator:
    name = class_name(type(collator))
    if name == _LANGUAGE_MODELLING and not vars(collator)["mlm"] and pads_with_eos(vars(collator)["tokenizer"]):
        return wrap(collator, tokenizer, plan, plain=False, relabel=label_every_real_token)
    return wrap(collator, tokenizer, plan, plain=name in _PLAIN)


def wrap(
    collator: Collator,
    tokenizer: Any,
    plan: Plan,
    *,
    plain: bool,
    ignorable: frozenset[str] = frozenset(),
    relabel: Callable[..., None] | None = None,
    then: Callable[[dict[str, Any]], Any] | None = None,
) -> Collator:
    """Wrap a host's collator. `plain` vouches that its class does nothing to text but pad it."""
    from .collator import SmartPadCollator  # It needs torch, and planning loads this module.

    # Where padding is given labels, its amount is part of the loss, so the host's own rounding has to stay.
    labels_padding = getattr(collator, "label_pad_token_id", IGNORE_INDEX) != IGNORE_INDEX
    only_pads = (
        getattr(collator, "padding", True) in (True, "longest")
        and getattr(collator, "return_tensors", "pt") == "pt"
        and not hasattr(getattr(collator, "model", None), "prepare_decoder_input_ids_from_labels")
    )
    own_tokenizer = getattr(collator, "tokenizer", None)
    ours = SmartPadCollator(
        tokenizer if own_tokenizer is None else own_tokenizer,
        plan.rounding,
        fallback=collator if labels_padding else with_multiple(collator, None),
        fast=plain and only_pads and not labels_padding,
        ignorable=ignorable,
        relabel=relabel,
        then=then,
    )
    # A number in the settings replaces the host's own, whose key it shares.
    if plan.rounding.hard_multiple:
        ours.host_multiple = getattr(collator, "__dict__", {}).get("pad_to_multiple_of")
    return ours
