"""Tells the code that smartpad has read from all other code, which is called foreign. It needs no torch."""

import dis
import inspect
from collections.abc import Iterator
from functools import cache, partial
from itertools import pairwise
from types import CodeType
from typing import Any

from .seams import innermost

KNOWN = frozenset(
    {"builtins", "contextlib", "functools", "torch", "transformers", "accelerate", "deepspeed", "peft", "trl"}
    | {"axolotl", "ringmaster", "llamafactory", "smartpad_plugin", "smartpad_axolotl", "smartpad_llamafactory"}
    | {"bitsandbytes", "cut_cross_entropy", "fla", "liger_kernel", "torchao", "transformer_engine"}
)


def is_foreign(code: Any) -> bool:
    """Whether a class or a callable, or anything that it wraps, was written outside the known packages."""
    code = innermost(code)
    if inner := code.func if isinstance(code, partial) else getattr(code, "__func__", getattr(code, "fget", None)):
        own = is_foreign(inner)
    else:  # `functools.wraps` copies `__module__` from the wrapped function, but not the globals.
        module = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", "builtins")
        own = str(module).partition(".")[0] not in KNOWN
    return own or (hasattr(code, "__wrapped__") and is_foreign(code.__wrapped__))


@cache
def methods_of(cls: type, entry: str) -> tuple[str, ...]:
    """Return `entry`, and the methods that it calls on `self`, directly or through others."""
    found = [entry]
    for name in found:
        versions = [inspect.unwrap(vars(base)[name]) for base in cls.__mro__ if name in vars(base)]
        called = (each for version in versions for each in _read_from_self(getattr(version, "__code__", None)))
        found += sorted(each for each in set(called) - set(found) if inspect.isfunction(getattr(cls, each, None)))
    return tuple(found)


def overrides(owner: Any, name: str) -> bool:
    """Whether foreign code has a part in this method, on the instance or in any of its classes."""
    return any(is_foreign(vars(each).get(name)) for each in (owner, *type(owner).__mro__))


def _read_from_self(code: Any) -> Iterator[str]:
    for loaded, read in pairwise(dis.get_instructions(code) if code else ()):
        last = loaded.argval[-1:] if isinstance(loaded.argval, tuple) else (loaded.argval,)  # 3.13 loads two at once.
        if last == ("self",) and read.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield read.argval
        elif isinstance(loaded.argval, CodeType):
            yield from _read_from_self(loaded.argval)
