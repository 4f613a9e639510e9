"""LLaMA-Factory on the oldest torch that it allows. `make test-older` builds that environment."""

import pytest
import torch

from harness.compare import assert_same_training
from smartpad_plugin import ConfigError

REASON = "all but the alignment needs torch 2.6 or later, and 2.4.1 is installed"


def test_the_run_is_aligned_and_says_why_it_gets_no_more(job, said):
    assert not hasattr(torch.cuda, "get_per_process_memory_fraction")
    ours, stock = (job(evaluate=True, checkpointing=True, stock=stock).run() for stock in (False, True))
    assert f"DEBUG smartpad: batching = host: {REASON}" in said
    assert {length % 16 for length in ours.lengths} == {0} != {length % 16 for length in stock.lengths}
    assert_same_training(ours, stock)


def test_a_compiled_run_is_not_probed(job, said):
    with torch._dynamo.config.patch(disable=True):
        ours = job(keys={"torch_compile": True, "torch_compile_backend": "eager"}).run()
    assert len(ours.logged("loss")) == 3
    assert not any("the probe" in line for line in said)


def test_packing_still_keeps_samples_apart(job):
    assert job(keys={"smartpad": {"packing": True}}).run().flattened


def test_a_forced_layout_stops_the_run(job):
    with pytest.raises(ConfigError, match=REASON):
        job(keys={"smartpad": {"batching": "flatten"}}).run()
