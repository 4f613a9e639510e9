"""Wraps methods on one trainer instance, leaving its class alone."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Route `owner.name(...)` through `wrapper(original, ...)`."""
    original = getattr(owner, name)
    setattr(owner, name, update_wrapper(partial(wrapper, original), original))
