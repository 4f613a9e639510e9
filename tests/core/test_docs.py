"""Holds the manual to the code."""

import re
from pathlib import Path

import pytest
import yaml

import smartpad_plugin
from smartpad_plugin import hookspecs
from smartpad_plugin.cli.main import main
from smartpad_plugin.config.settings import BLOCK_KEYS, Settings, read_settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EVERY_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text(name):
    return (ROOT / "docs" / name).read_text()


def blocks(content, language):
    return re.findall(rf"```{language}\n(.*?)```", content, re.DOTALL)


@EVERY_PAGE
def test_examples_load_and_named_settings_exist(page):
    content = page.read_text()
    for block in blocks(content, "yaml"):
        read_settings(yaml.safe_load(block))
    for block in blocks(content, "python"):
        compile(block, page.name, "exec")
    assert set(re.findall(r"`smartpad\.(\w+)", content)) <= set(BLOCK_KEYS)


@EVERY_PAGE
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_settings_page_has_every_key_with_its_default():
    shown = yaml.safe_load(blocks(text("settings.md"), "yaml")[0])
    assert tuple(shown["smartpad"]) == BLOCK_KEYS
    assert read_settings(shown) == Settings()


def test_the_plugin_page_shows_the_tested_example_and_every_hook():
    for name in ("smartpad_block_sparse.py", "pyproject.toml"):
        assert (ROOT / "docs" / "example_plugin" / name).read_text() in text("plugins.md")
    assert (ROOT / "docs" / "example_family" / "smartpad_olmo_hybrid.py").read_text() in text("plugins.md")
    assert all(f"`{name}(" in text("plugins.md") for name in dir(hookspecs) if name.startswith("smartpad_"))


def test_every_public_name_and_flag_is_documented():
    assert [name for name in smartpad_plugin.__all__ if f"`{name}" not in text("api.md")] == []
    flags = [flag for command in main.commands.values() for each in command.params for flag in each.opts]
    assert [flag for flag in flags if flag.startswith("--") and f"`{flag}" not in text("commands.md")] == []


def test_troubleshooting_quotes_messages_that_exist():
    sources = [*(ROOT / "smartpad_plugin").rglob("*.py"), *(ROOT / "integrations").rglob("*.py")]
    code = re.sub(r'"\s+f?"', "", "".join(path.read_text() for path in sources))
    quoted = re.findall(r"^\| \*\*(.*?)\*\*", text("troubleshooting.md"), re.MULTILINE)
    assert len(quoted) > 10
    assert [message for message in quoted if message not in code] == []
