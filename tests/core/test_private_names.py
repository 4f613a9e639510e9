"""Outside `smartpad_plugin/private`, the core uses no private name of another library."""

import ast
import re
from pathlib import Path

import pytest

CORE = Path(__file__).parents[2] / "smartpad_plugin"
OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields"}


def is_own(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def parts_of_names(tree):
    """Strings such as the end of `f"{name}_token"`, which are no names themselves."""
    for node in ast.walk(tree):
        is_suffix = isinstance(node, ast.Call) and getattr(node.func, "attr", None) in ("endswith", "removesuffix")
        if is_suffix or isinstance(node, ast.JoinedStr):
            yield from (part for part in ast.walk(node) if isinstance(part, ast.Constant))


def private_names(source):
    tree, used, own = ast.parse(source), set(), set(OF_NAMED_TUPLES)
    parts = set(parts_of_names(tree))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            (own if is_own(node.value) else used).add(node.attr)
        elif isinstance(node, ast.ClassDef):
            own.add(node.name)
        elif isinstance(node, ast.keyword) and node.arg:
            used.add(node.arg)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in parts:
            used.add(node.value)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            used.update(node.module.split("."), (alias.name for alias in node.names))
        elif isinstance(node, ast.Import):
            used.update(part for alias in node.names for part in alias.name.split("."))
    return {name for name in used - own if re.fullmatch(r"_(?!smartpad)[A-Za-z]\w*", name)}


def test_they_stay_in_their_folder():
    paths = [path for path in CORE.rglob("*.py") if path.parent != CORE / "private"]
    assert len(paths) > 100
    assert {str(path.relative_to(CORE)): names for path in paths if (names := private_names(path.read_text()))} == {}


@pytest.mark.parametrize(
    "source",
    [
        "trainer._hidden()",
        "self._trainer._hidden = 1",
        "getattr(model, '_hidden')",
        "patch_attr(config, _hidden=1)",
        "from torch.utils._hidden import name",
        "from torch import _hidden",
        "import torch._hidden",
    ],
)
def test_each_way_to_reach_one_is_found(source):
    assert private_names(source) == {"_hidden"}
