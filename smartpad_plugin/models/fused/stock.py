"""Tells whether a module still computes by its library's own code."""

from torch import nn


def has_stock_forward(module: nn.Module) -> bool:
    """Liger, Unsloth, hub kernels and offloading replace it, on the class or on the instance."""
    cls = type(module)
    written_in = getattr(cls.forward, "__globals__", {}).get("__name__")
    return written_in == cls.__module__ and "forward" not in vars(module)
