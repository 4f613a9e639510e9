"""The built-in answer to `smartpad_build_collator`, and the pieces that adapters build theirs from."""

import copy
from collections.abc import Callable
from typing import Any

from ..hookspecs import hookimpl
from ..planning.plan import Plan
from .fields import IGNORE_INDEX

Collator = Callable[..., Any]

# Exact classes only: a subclass may do anything.
_PLAIN = (
    "transformers.data.data_collator.DataCollatorForSeq2Seq",
    "transformers.data.data_collator.DataCollatorWithPadding",
)


@hookimpl(trylast=True)
def smartpad_build_collator(collator: Collator, tokenizer: Any, plan: Plan) -> Collator:
    return wrap(collator, tokenizer, plan, plain=class_name(type(collator)) in _PLAIN)


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def wrap(
    collator: Collator, tokenizer: Any, plan: Plan, *, plain: bool, ignorable: frozenset[str] = frozenset()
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
    return SmartPadCollator(
        tokenizer if own_tokenizer is None else own_tokenizer,
        plan.rounding,
        fallback=collator if labels_padding else with_multiple(collator, None),
        fast=plain and only_pads and not labels_padding,
        ignorable=ignorable,
    )


def with_multiple(collator: Collator, multiple: int | None) -> Collator:
    """Return a copy that rounds to `multiple`, or the collator itself if it has no such option."""
    if getattr(collator, "__dict__", {}).get("pad_to_multiple_of", multiple) == multiple:
        return collator
    changed = copy.copy(collator)
    vars(changed)["pad_to_multiple_of"] = multiple
    return changed
