"""Puts smartpad's collators on a trainer, and keeps them there."""

from collections.abc import Callable
from typing import Any

from .seams import around

_ATTRIBUTES = ("data_collator", "eval_data_collator")
_LOADERS = ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader")


def install_collators(trainer: Any, build: Callable[[Any], Any]) -> None:
    built: dict[str, Any] = {}

    def refresh() -> None:
        for name in _ATTRIBUTES:
            collator = getattr(trainer, name, None)
            if collator is not None and not any(collator is ours for ours in built.values()):
                built[name] = build(collator)
                setattr(trainer, name, built[name])

    # Another plugin may set its own collator after smartpad has attached.
    def with_our_collators(get_loader: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        refresh()
        return get_loader(*args, **kwargs)

    refresh()
    for name in _LOADERS:
        around(trainer, name, with_our_collators)
