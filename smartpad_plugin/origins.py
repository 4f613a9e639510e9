"""Tells the code that smartpad has read from all other code, which is called unrecognised. It needs no torch."""

import dis
import inspect
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from itertools import pairwise
from types import CodeType
from typing import Any, TypeVar, cast

from .patching import innermost

HookT = TypeVar("HookT", bound=Callable[..., Any])

_READ_ONLY = "_smartpad_read_only"
KNOWN = frozenset(
    {"builtins", "contextlib", "functools", "torch", "transformers", "accelerate", "deepspeed", "peft", "trl"}
    | {"axolotl", "ringmaster", "llamafactory", "smartpad_plugin", "smartpad_axolotl", "smartpad_llamafactory"}
    | {"bitsandbytes", "cut_cross_entropy", "fla", "liger_kernel", "torchao", "transformer_engine"}
)


def is_unrecognised(code: Any, also_known: Collection[str] = ()) -> bool:
    """Whether a class or a callable, or anything that it wraps, was written outside the known packages."""
    code = innermost(code)
    if inner := _inner(code):
        own = is_unrecognised(inner, also_known)
    else:  # `functools.wraps` copies `__module__` from the wrapped function, but not the globals.
        module = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", "builtins")
        is_named = f"{module}.".startswith(tuple(f"{package}." for package in also_known))
        own = not is_named and str(module).partition(".")[0] not in KNOWN
    return own or (hasattr(code, "__wrapped__") and is_unrecognised(code.__wrapped__, also_known))


def _inner(code: Any) -> Any:
    return code.func if isinstance(code, partial) else getattr(code, "__func__", getattr(code, "fget", None))


def read_only(hook: HookT) -> HookT:
    """Return `hook`, marked as one that only watches: it changes no tensor, and nothing that training reads.

    smartpad then acts as it would without the hook, which sees smartpad's passes and the probe's calls.
    """
    if not callable(hook):
        raise TypeError(f"smartpad: read_only() takes a hook, not {type(hook).__name__}. Call it before registering.")
    marked: Any = hook if hasattr(hook, "__dict__") and not inspect.ismethod(hook) else partial(hook)
    vars(marked)[_READ_ONLY] = marked  # `functools.wraps` would copy a plain flag to a wrapper.
    return cast(HookT, marked)


def is_read_only(hook: Any) -> bool:
    if getattr(hook, _READ_ONLY, None) is hook:
        return True
    if inner := _inner(hook):
        return is_read_only(inner)
    return not inspect.isroutine(hook) and inspect.ismethod(hook.__call__) and is_read_only(hook.__call__)


@cache
def methods_of(cls: type, entry: str) -> tuple[str, ...]:
    """Return `entry`, and the methods that it calls on `self`, directly or through others."""
    found = [entry]
    for name in found:
        versions = [inspect.unwrap(vars(base)[name]) for base in cls.__mro__ if name in vars(base)]
        called = (method for version in versions for method in _read_from_self(getattr(version, "__code__", None)))
        found += sorted(method for method in set(called) - set(found) if inspect.isfunction(getattr(cls, method, None)))
    return tuple(found)


def overrides(owner: Any, name: str) -> bool:
    """Whether unrecognised code has a part in this method, on the instance or in any of its classes."""
    return any(is_unrecognised(vars(holder).get(name)) for holder in (owner, *type(owner).__mro__))


def _read_from_self(code: Any) -> Iterator[str]:
    for loaded, read in pairwise(dis.get_instructions(code) if code else ()):
        last = loaded.argval[-1:] if isinstance(loaded.argval, tuple) else (loaded.argval,)  # 3.13 loads two at once.
        if last == ("self",) and read.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield read.argval
        elif isinstance(loaded.argval, CodeType):
            yield from _read_from_self(loaded.argval)
