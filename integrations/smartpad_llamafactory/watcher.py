"""An import hook that patches LLaMA-Factory's modules as they load, and is inert until they do."""

import sys

from .modules import HPARAMS, LOADER, TRAINERS, TUNER, V1_PARSER

TYPE_CHECKING = False  # Importing `typing` alone would take longer than this hook may.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_WATCHED = (HPARAMS, LOADER, TUNER, V1_PARSER, *TRAINERS)


def install() -> None:
    """Activate smartpad in LLaMA-Factory, before or after it is imported. A second call changes nothing."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    for name in _WATCHED:
        if name in sys.modules:
            _patch(sys.modules[name])


def _patch(module: "ModuleType") -> None:
    from .patches import patch

    patch(module)


class _Finder:
    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _WATCHED:
            return None
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        self._loader.exec_module(module)
        _patch(module)
