"""Installs smartpad with pip into a copy of the host's environment, outside the checkout."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from harness.hosts import HOST

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def run(*command, cwd):
    result = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout + result.stderr


class Environment:
    """Links to every package of the running environment but smartpad, which spares gigabytes of copying."""

    def __init__(self, folder):
        venv.create(folder, with_pip=True, symlinks=True)
        self.folder, self.python = folder, folder / "bin" / "python"
        packages = Path(sysconfig.get_path("purelib"))
        self.packages = folder / packages.relative_to(sys.prefix)
        for entry in packages.iterdir():
            if "smartpad" not in entry.name and not (self.packages / entry.name).exists():
                (self.packages / entry.name).symlink_to(entry)
        script = Path(sys.executable).with_name({"llamafactory": "llamafactory-cli", "axolotl": "axolotl"}[HOST])
        ours = self.python.with_name(script.name)
        ours.write_text(f"#!{self.python}\n" + script.read_text().split("\n", 1)[1])
        ours.chmod(0o755)

    def pip(self, *arguments):
        return run(self.python, "-m", "pip", *arguments, cwd=self.folder)

    def install(self, source):
        """Returns the packages that pip installed. The dry run comes first, to keep the linked ones safe."""
        report = self.folder.parent / "report.json"
        self.pip("install", "--dry-run", "--report", report, source)
        names = [item["metadata"]["name"] for item in json.loads(report.read_text())["install"]]
        if len(names) == 1:
            self.pip("install", source)
        return names

    def files(self):
        return {*self.packages.iterdir(), *self.python.parent.iterdir()} - {self.packages / "__pycache__"}

    def train(self, job):
        return run("env", f"PATH={self.python.parent}:/usr/bin:/bin", *job.command(self.python), cwd=job.folder)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("install") / "env")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("smartpad_plugin", "integrations"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "test", cwd=folder)
    return folder


def multiple_in(log):
    assert "train_runtime" in log
    return int(re.search(r"smartpad: pad_to_multiple_of = (\d+)", log)[1])


def test_from_a_git_url(environment, repository, job):
    before = environment.files()
    assert environment.install(f"git+{repository.as_uri()}") == ["smartpad"]
    if HOST == "llamafactory":  # Which the install alone switches on. The next test trains in both hosts.
        assert multiple_in(environment.train(job(steps=1))) == 16
    environment.pip("uninstall", "--yes", "smartpad")
    assert environment.files() == before


def test_from_the_wheel_with_the_documented_plugin(environment, repository, job, tmp_path):
    before = environment.files()
    environment.pip("wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
    assert environment.install(next(tmp_path.glob("smartpad-*.whl"))) == ["smartpad"]
    ours = job(steps=1)
    plan = [environment.python.with_name("smartpad"), "plan", ours.write_config(), "--json"]
    assert json.loads(run(*plan, cwd=tmp_path))["pad_to_multiple_of"] == 16

    environment.pip("install", ROOT / "docs" / "example_plugin")
    log = environment.train(ours)
    assert multiple_in(log) == 96
    assert "the block-sparse attention kernel needs a multiple of 96" in ours.report()["plan"]["reasons"]

    environment.pip("uninstall", "--yes", "smartpad", "smartpad-block-sparse")
    assert environment.files() == before
    assert "smartpad" not in run(environment.python, "-c", "import sys; print(*sys.modules)", cwd=tmp_path)


def test_the_editable_install_that_runs_these_tests_is_active_from_the_start(tmp_path):
    script = "import sys; print(sys.modules['smartpad_llamafactory'].__file__)"
    assert Path(run(sys.executable, "-c", script, cwd=tmp_path).strip()).is_relative_to(ROOT)
