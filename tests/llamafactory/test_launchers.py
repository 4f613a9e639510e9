"""Two CPU ranks under the other launchers, with the files in configs/. torchrun is in tests/hosts."""

import pytest

from harness.ranks import ROOT, run_on_ranks
from tests.hosts.rank_jobs import DisabledOnRankOne

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("launcher", ["accelerate", "deepspeed"])
def test_each_rank_gets_smartpads_shapes(job, tmp_path, launcher):
    engines = {name: {"deepspeed": str(ROOT / "configs" / "deepspeed" / f"{name}.json")} for name in ("zero2", "zero3")}
    jobs = {
        name: job(keys={"ddp_backend": "gloo", "pad_to_multiple_of": 40, **keys})
        for name, keys in {"ddp": {}, **engines}.items()
    }
    for name, records in run_on_ranks(jobs, tmp_path, launcher).items():
        for record in records:
            assert record.wrapper == ("DistributedDataParallel" if name == "ddp" else "DeepSpeedEngine")
            assert len(record.logged("loss")) == 3
            assert record.flattened
            assert {length % 40 for length in record.lengths} == {0}


def test_a_rank_without_smartpad_ends_the_run_and_nothing_hangs(job, tmp_path):
    with pytest.raises(RuntimeError, match="rank 1 has made none"):
        run_on_ranks({"job": DisabledOnRankOne(job(keys={"ddp_backend": "gloo"}))}, tmp_path)
