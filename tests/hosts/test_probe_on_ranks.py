"""The probe on two gloo ranks, where it fails, and where FSDP2 gathers weights in float8.

A rank that stops ends its launch, so each host tries that under one wrapper. `make test-sweep` tries the other.
"""

import subprocess

import numpy as np
import pytest

from harness.compare import assert_same_training
from harness.hosts import HOST
from harness.ranks import ROOT, run_on_ranks
from tests.hosts.rank_jobs import CAUSE, FailsAtTheEnd, FailsInProbe, Float8AllGather, Fsdp2, swallowing

pytestmark = pytest.mark.slow

WRAPPERS = ("ddp", "fsdp2", "zero3")
# Axolotl's process stays set up for ZeRO-3 once it has run it.
STOPPED, OTHER = ("zero3", "fsdp2") if HOST == "axolotl" else ("fsdp2", "zero3")
SAID = f"on rank 1, the probe failed (RuntimeError: {CAUSE})"
STOPS = f"{SAID}, and the other ranks cannot go on without it"
SHORT_WAIT = ("smartpad_plugin.probe.ranks.WAIT_FOR_INDEPENDENT_PEERS", 20)


@pytest.fixture(scope="module")
def make(job):
    def make_job(wrapper, stage="sft", **options):
        keys = {"ddp_backend": "gloo"}
        if wrapper == "zero3":
            keys["deepspeed"] = str(ROOT / "configs" / "deepspeed" / "zero3.json")
        made = job(stage, micro_batch=2, steps=2, learning_rate=0.005, keys=keys, **options)
        return Fsdp2(made) if wrapper == "fsdp2" else made

    return make_job


@pytest.fixture(scope="module")
def runs(make, tmp_path_factory):
    jobs = {
        "slow peer": FailsInProbe(make("ddp"), (1,), delay=3),
        "in the loss": FailsInProbe(make("ddp"), (1,), in_loss=True, patches=(SHORT_WAIT,)),
        "stock dpo": make("ddp", "dpo", stock=True),
        "in the loss of dpo": FailsInProbe(make("ddp", "dpo"), (1,), in_loss=True, patches=(SHORT_WAIT,)),
        "at the end": FailsAtTheEnd(make("fsdp2")),
        "float8": Float8AllGather(make("ddp")),
        "float8 in the host's layout": Float8AllGather(make("ddp"), dequantises=False),
    }
    for wrapper in WRAPPERS:
        jobs["stock", wrapper] = make(wrapper, stock=True)
        jobs["on all", wrapper] = FailsInProbe(make(wrapper), (0, 1))
    fatal = FailsInProbe(make(STOPPED), (1,))
    return run_on_ranks(jobs, tmp_path_factory.mktemp(f"{HOST}-probe"), fatal=fatal, seconds=400)


def assert_in_the_hosts_layout(records, stock):
    for ours, host in zip(records, stock, strict=True):
        assert not isinstance(ours, str), ours
        assert not ours.flattened
        assert (ours.real_tokens, len(ours.batches)) == (host.real_tokens, len(host.batches))
        assert_same_training(ours, host)


def assert_stopped_with_the_cause(status, printed):
    assert status
    first = next(line for line in printed.splitlines() if "Error" in line)
    assert SAID in first
    assert STOPS in printed
    assert "train_runtime" not in printed


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_same_error_on_all_ranks_gives_the_hosts_layout(runs, wrapper):
    assert_in_the_hosts_layout(runs["on all", wrapper], runs["stock", wrapper])


def test_under_ddp_the_run_goes_on_although_the_other_rank_is_slow(runs):
    assert_in_the_hosts_layout(runs["slow peer"], runs["stock", "ddp"])


def test_under_ddp_the_run_goes_on_although_the_trainer_gathers_metrics_in_its_loss(runs):
    assert_in_the_hosts_layout(runs["in the loss"], runs["stock", "ddp"])
    assert_in_the_hosts_layout(runs["in the loss of dpo"], runs["stock dpo"])


def test_a_rank_that_leaves_the_others_gathering_prints_the_cause_and_ends_the_run(runs):
    assert_stopped_with_the_cause(*runs["fatal"])


def test_after_the_last_gathering_every_rank_stops_with_the_cause(runs):
    assert [STOPS in said for said in runs["at the end"]] == [True, True]


def test_float8_all_gather_gets_a_layout(runs):
    """The control leaves the gathered weight in float8 for the probe. FP8's scales follow the layout."""
    for ours, control in zip(runs["float8"], runs["float8 in the host's layout"], strict=True):
        assert ours.flattened
        assert not control.flattened
        np.testing.assert_allclose(ours.logged("loss"), control.logged("loss"), rtol=5e-3)
        np.testing.assert_allclose(ours.logged("grad_norm"), control.logged("grad_norm"), rtol=5e-2)


@pytest.mark.sweep
def test_the_other_wrapper_ends_the_run_too(make, tmp_path):
    ended = run_on_ranks({}, tmp_path, fatal=FailsInProbe(make(OTHER), (1,)), seconds=200)
    assert_stopped_with_the_cause(*ended["fatal"])


@pytest.mark.sweep
def test_the_control_that_swallows_the_error_aborts_or_hangs_without_the_cause(make, tmp_path):
    patches = (("smartpad_plugin.probe.ranks.Ranks.agreed", swallowing),)
    try:
        ended = run_on_ranks({}, tmp_path, fatal=FailsInProbe(make(OTHER), (1,), patches=patches), seconds=90)
    except subprocess.TimeoutExpired:
        ended = {"fatal": (1, (tmp_path / "ranks.log").read_text())}
    status, printed = ended["fatal"]
    assert status
    assert CAUSE not in printed
