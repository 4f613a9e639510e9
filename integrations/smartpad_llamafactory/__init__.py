"""smartpad's adapter for LLaMA-Factory.

Every Python process in the environment imports this package through a .pth file, so it, `watcher` and `modules` load
nothing but modules that the interpreter already has.
"""

from .watcher import install

__all__ = ["install"]
