import ast
import doctest
import re
from pathlib import Path

import smartpad_plugin
from smartpad_plugin import hookspecs
from smartpad_plugin.config.settings import BLOCK_KEYS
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


def test_docstring_examples_run():
    result = doctest.testmod(rounding)
    assert result.attempted
    assert not result.failed


def test_the_plugin_page_shows_the_tested_example_and_every_hook():
    page = (ROOT / "docs" / "plugins.md").read_text()
    for name in ("smartpad_block_sparse.py", "pyproject.toml"):
        assert (ROOT / "docs" / "example_plugin" / name).read_text() in page
    assert all(f"`{name}" in page for name in dir(hookspecs) if name.startswith("smartpad_"))


def test_the_settings_page_has_every_key():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert [key for key in BLOCK_KEYS if f"`{key}`" not in page] == []


def test_links_between_pages_resolve():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
