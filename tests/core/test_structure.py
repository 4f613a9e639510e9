import ast
import doctest
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import smartpad_plugin
from smartpad_plugin import toolkit
from smartpad_plugin.data.packing import bfd
from smartpad_plugin.planning import rounding

ROOT = Path(__file__).parents[2]


def test_the_core_imports_no_host_and_no_adapter():
    imported = set()
    for path in Path(smartpad_plugin.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    assert "pluggy" in imported
    assert not imported & {"llamafactory", "axolotl", "smartpad_llamafactory", "smartpad_axolotl"}


def test_no_imports_go_in_a_circle():
    """Those under TYPE_CHECKING never run."""
    graph = {}
    for top in (ROOT / "smartpad_plugin", *(ROOT / "integrations").glob("smartpad_*/")):
        for path in top.rglob("*.py"):
            name = ".".join(path.relative_to(top.parent).with_suffix("").parts)
            body = [node for node in ast.parse(path.read_text()).body if not isinstance(node, ast.If)]
            imports = [node for node in body if isinstance(node, ast.ImportFrom)]
            homes = [resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0]) for node in imports]
            members = [
                f"{home}.{alias.name}" for home, node in zip(homes, imports, strict=True) for alias in node.names
            ]
            graph[name] = {*homes, *members}
    assert len(graph) > 50
    assert list(TopologicalSorter(graph).static_order())


@pytest.mark.parametrize("module", [rounding, toolkit, bfd], ids=lambda module: module.__name__)
def test_docstring_examples_run(module):
    result = doctest.testmod(module)
    assert result.attempted
    assert not result.failed
