"""Puts a stand-in for Transformer Engine under accelerate's real conversion and autocast."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from accelerate import Accelerator
from accelerate.utils import imports

NAME = "transformer_engine"


@contextmanager
def standing_in_for_the_engine() -> Iterator[list[bool]]:
    """Yields `engine_layers.calls`."""
    spec = spec_from_file_location(f"{NAME}.pytorch", Path(__file__).with_name("engine_layers.py"))
    layers: Any = module_from_spec(spec)
    spec.loader.exec_module(layers)
    layers.fp8 = SimpleNamespace(check_mxfp8_support=lambda: (False, ""))
    recipe = SimpleNamespace(DelayedScaling=dict, Format=SimpleNamespace(HYBRID="HYBRID"))
    common = SimpleNamespace(recipe=recipe)
    package = SimpleNamespace(pytorch=layers, common=common, __spec__=ModuleSpec(NAME, None))
    parts = {"": package, ".pytorch": layers, ".pytorch.fp8": layers.fp8, ".common": common, ".common.recipe": recipe}
    sys.modules.update({NAME + name: part for name, part in parts.items()})
    is_there = imports._is_package_available
    try:
        with (
            mock.patch.object(
                imports, "_is_package_available", lambda name, *rest: name == NAME or is_there(name, *rest)
            ),
            # LLaMA-Factory replaces it for good.
            mock.patch.object(Accelerator, "__init__", Accelerator.__init__),
            mock.patch.object(Accelerator, "_te_fp8_patched", False, create=True),
        ):
            yield layers.calls
    finally:
        for name in parts:
            del sys.modules[NAME + name]
