"""These tests run on CUDA's code path: on the simulated GPU by `make test`, and on a real one by `make gpu`."""

from functools import partial

import pytest
import torch

from harness.watch import in_probe
from smartpad_plugin.models.attention import varlen
from tests.trainer import conftest as plain

both, installed, prompted, samples, tokenizer = (
    plain.both,
    plain.installed,
    plain.prompted,
    plain.samples,
    plain.tokenizer,
)
quick_garbage_collection, trainer_on_cpu = plain.quick_garbage_collection, plain.trainer


def pytest_runtest_setup():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or the simulated one: python -m harness.gpu pytest tests/gpu")


@pytest.fixture
def trainer(trainer_on_cpu):
    return partial(trainer_on_cpu, use_cpu=False)


@pytest.fixture
def varlen_calls(monkeypatch):
    """The queries and keys of each call that smartpad makes of the variable-length kernel, outside the probe."""
    kernel, calls = varlen.varlen_kernel, []

    def noting(query, key, *args, **options):
        if not in_probe():
            calls.append((len(query), len(key)))
        return kernel(query, key, *args, **options)

    monkeypatch.setattr(varlen, "varlen_kernel", noting)
    return calls
