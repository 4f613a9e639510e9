"""What `make test` does where the simulated GPU cannot be built."""

import sys

import pytest

from harness.gpu import __main__ as launcher
from harness.gpu import runtime


@pytest.fixture
def launch(monkeypatch, tmp_path):
    def run(platform="linux", cuda=True, gcc=True, ci=False, flags=("--if-possible",)):
        if cuda:
            (tmp_path / "torch" / "lib").mkdir(parents=True)
            (tmp_path / "torch" / "lib" / "libtorch_cuda.so").touch()
        monkeypatch.setattr(runtime, "_packages", lambda: tmp_path)
        monkeypatch.setattr(sys, "argv", ["harness.gpu", *flags, "pytest", "-q"])
        monkeypatch.setenv("CI", "true" * ci)
        if not gcc:
            monkeypatch.setenv("PATH", str(tmp_path))
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
            patch.setattr(sys, "platform", platform)
            launcher.main()
        return stopped.value.code

    return run


@pytest.mark.parametrize(
    ("machine", "named"),
    [
        ({"platform": "darwin", "ci": True}, "Linux, and this is darwin"),
        ({"cuda": False, "ci": True}, "torch's CUDA build"),
        ({"gcc": False}, "gcc"),
    ],
)
def test_it_names_what_is_missing_and_goes_on(launch, capsys, machine, named):
    assert not launch(**machine)
    assert f"NOT RUN: the simulated GPU needs {named}" in capsys.readouterr().err


@pytest.mark.parametrize("case", [{"ci": True}, {"flags": ()}], ids=["in CI", "when it is asked for by name"])
def test_on_linux_with_cudas_build_that_is_a_failure(launch, case):
    assert launch(gcc=False, **case)
