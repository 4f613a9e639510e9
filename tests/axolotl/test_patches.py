import pytest
from axolotl.cli.config import load_cfg
from axolotl.integrations.base import BasePlugin

from harness.compare import assert_same_training
from smartpad_axolotl import SmartPadPlugin
from smartpad_plugin import ConfigError
from tests.hosts.pack_jobs import Packing


def test_not_listed_is_not_active_even_after_a_run_that_listed_it(job):
    job(steps=1).run()
    assert {length % 64 for length in job(axolotl={"plugins": []}).run().lengths} == {0}


def test_switched_off_the_hosts_own_integer_still_counts(job):
    keys = {"pad_to_multiple_of": 20, "smartpad": {"enabled": False}}
    assert {length % 20 for length in job(keys=keys).run().lengths} == {0}


@pytest.mark.parametrize(("given", "carried"), [(None, 1), (20, 20), ("auto", "auto")])
def test_a_validated_config_can_be_registered_again(job, given, carried):
    cfg = load_cfg(str(job(keys={"pad_to_multiple_of": given}).write_config()))
    SmartPadPlugin().register(cfg)
    assert cfg.smartpad_pad_to_multiple_of == carried


KEPT = {"smartpad": {"batching": "host"}}


def test_padding_to_the_sequence_length_is_kept_and_aligned(job):
    assert set(job(max_length=500, keys=KEPT, axolotl={"pad_to_sequence_len": True}).run().lengths) == {504}


def test_balance_labels_keeps_its_sampler(job):
    ours = job(keys={"pad_to_multiple_of": 64, **KEPT}, axolotl={"balance_labels": True}).run()
    stock = job(stock=True, axolotl={"balance_labels": True}).run()
    assert ours.lengths == stock.lengths
    assert ours.logged("loss") == pytest.approx(stock.logged("loss"), abs=1e-5)


def test_a_host_without_the_hook(said, monkeypatch):
    monkeypatch.delattr(BasePlugin, "post_trainer_create")
    cfg = {"base_model": "/no/model"}
    SmartPadPlugin().register(cfg)
    assert cfg == {"base_model": "/no/model"}
    assert ["Standing aside" in line for line in said] == [True]
    with pytest.raises(ConfigError, match=r"supports Axolotl 0\."):
        SmartPadPlugin().register({**cfg, "pad_to_multiple_of": "auto"})


def test_the_hosts_variable_length_sdpa_leaves_the_buckets_alone(job):
    """On a GPU the host patches SDPA so for `sample_packing`. On a CPU the patch builds a mask from the positions."""
    from axolotl.monkeypatch.attention.sdpa_varlen import patch_sdpa_varlen, unpatch_sdpa_varlen

    ours, stock = (Packing.of(job, "neat", steps=2, stock=each) for each in (False, True))
    assert patch_sdpa_varlen()
    try:
        assert_same_training(ours.run(), stock.run())
    finally:
        unpatch_sdpa_varlen()
    assert ours.job.report()["declined"] == {}
