"""Signals that reach `plan --data` or `compare` while a host runs."""

import signal
import sys

import pytest

from smartpad_plugin.trial.process import _process

SLEEPER = [sys.executable, "-c", "import time; time.sleep(60)"]


@pytest.fixture
def handle():
    """Sets how this process takes a signal, for one test."""
    before = {}
    yield lambda name, handler: before.setdefault(name, signal.signal(name, handler))
    for name, handler in before.items():
        signal.signal(name, handler)


@pytest.mark.parametrize("name", [signal.SIGTERM, signal.SIGHUP], ids=lambda name: name.name)
def test_a_fatal_signal_ends_the_host_too(handle, name):
    handle(name, signal.SIG_DFL)
    with pytest.raises(KeyboardInterrupt), _process(SLEEPER, {}) as host:
        signal.raise_signal(name)
    assert host.returncode == -signal.SIGKILL
    assert signal.getsignal(name) is signal.SIG_DFL


def test_a_run_under_nohup_outlives_the_terminal(handle):
    handle(signal.SIGHUP, signal.SIG_IGN)
    with _process(SLEEPER, {}) as host:
        assert signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        signal.raise_signal(signal.SIGHUP)
        assert host.poll() is None
