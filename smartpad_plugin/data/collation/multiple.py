"""Sets the multiple of another library's collator."""

import copy
from collections.abc import Callable
from typing import Any

Collator = Callable[..., Any]


def with_multiple(collator: Collator, multiple: int | None) -> Collator:
    """Return a copy that rounds to `multiple`, or the collator itself if it has no such option."""
    if getattr(collator, "__dict__", {}).get("pad_to_multiple_of", multiple) == multiple:
        return collator
    changed = copy.copy(collator)
    vars(changed)["pad_to_multiple_of"] = multiple
    return changed
