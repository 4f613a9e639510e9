"""Wraps methods on one trainer or module, leaving its class alone."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

from .errors import SmartPadError

Method = Callable[..., Any]
"""Of another library, with whatever arguments its version takes."""


class _Wrapper(partial[Any]):
    pass


def around(owner: Any, name: str, *wrappers: Method) -> None:
    """Route `owner.name(...)` through each `wrapper(inner, ...)`, outermost first. The class may be patched later."""
    method = vars(owner).get(name) or partial(_call_class, owner, name)
    for wrapper in reversed(wrappers):
        method = _Wrapper(wrapper, method)
    setattr(owner, name, update_wrapper(method, getattr(owner, name), updated=()))


def _call_class(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(owner), name)(owner, *args, **kwargs)


@contextmanager
def wrap_method(owner: Any, name: str, wrapper: Method) -> Iterator[None]:
    """Route `owner.name(...)` through `wrapper(inner, ...)` for the length of the block.

    A method that other code sets meanwhile stays. Unless it calls this one, that is an error.
    """
    method, attributes = getattr(owner, name), vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    is_open, is_wrapped = True, False

    def call(inner: Method, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_wrapped
        is_wrapped = is_wrapped or not _is_over(attributes.get(name), patch)
        return wrapper(inner, *args, **kwargs) if is_open else inner(*args, **kwargs)

    attributes[name] = patch = update_wrapper(_Wrapper(call, method), method, updated=())
    try:
        with _unless_replaced(owner, name, lambda: is_wrapped or attributes.get(name) is patch):
            yield
    finally:
        is_open = False
        if attributes.get(name) is patch:
            del attributes[name]
            attributes.update(before)


@contextmanager
def hold_attr(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Like `patch_attr`, for a value that other code must not change within the block."""
    with patch_attr(owner, **{name: value}), _unless_replaced(owner, name, lambda: getattr(owner, name) == value):
        yield


@contextmanager
def _unless_replaced(owner: Any, name: str, has_held: Callable[[], bool]) -> Iterator[None]:
    message = (
        f"other code replaced `{type(owner).__name__}.{name}` while smartpad had patched it, so this pass may be "
        "wrong. Have that code run before or between steps, or set `smartpad.batching: host`."
    )
    try:
        yield
    except Exception as error:
        if has_held():
            raise
        raise SmartPadError(message) from error
    if not has_held():
        raise SmartPadError(message)


def _is_over(method: Any, patch: Any) -> bool:
    """Whether `method` is this patch, or more of smartpad's around it."""
    while isinstance(method, _Wrapper) and method is not patch:
        method = method.args[-1]
    return method is patch


@contextmanager
def shadow_attr(owner: Any, **values: Any) -> Iterator[None]:
    """Set attributes on the instance itself, for the length of the block."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)


@contextmanager
def patch_attr(owner: Any, **values: Any) -> Iterator[None]:
    """Set attributes that `owner` already has, for the length of the block."""
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


def is_replaced(owner: Any, name: str) -> bool:
    """Whether someone other than smartpad has set this method on the instance."""
    method = innermost(vars(owner).get(name))
    return method is not None and getattr(method, "__func__", method) is not getattr(type(owner), name, None)


def remove_wrappers(owner: Any) -> None:
    """Undo every `around`."""
    for name, method in list(vars(owner).items()):
        if isinstance(method, _Wrapper):
            if is_replaced(owner, name):
                setattr(owner, name, innermost(method))
            else:
                delattr(owner, name)


def innermost(method: Any) -> Any:
    """The method below smartpad's wrappers, or None if that is the class's own."""
    while isinstance(method, _Wrapper):
        method = method.args[-1]  # A wrapper that is a partial itself has put its own arguments first.
    return None if getattr(method, "func", None) is _call_class else method


def comes_from(function: Any, packages: Collection[str]) -> bool:
    """Whether one of these top-level packages defines it."""
    return str(getattr(getattr(function, "func", function), "__module__", "")).partition(".")[0] in packages


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
