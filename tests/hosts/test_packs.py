"""The host's own packs, laid out anew. `make test-sweep` runs every format with and without masked prompts."""

import os
from contextlib import nullcontext
from functools import cache
from itertools import product

import pytest

from harness import data
from harness.compare import assert_same_training, samples_in
from harness.families import TEMPLATES, save_family
from harness.hosts import HOST
from harness.ranks import run_on_ranks
from smartpad_plugin.probe.pack_checks import IN_PART
from tests.hosts.pack_jobs import FORMATS, Packing, assert_laid_out, standing_in_for_fla
from tests.trainer.trl_jobs import PACKS, TrlPacks

SWEEP = bool(os.environ.get("SMARTPAD_SWEEP"))
PLAIN = ("plain" if HOST == "llamafactory" else "pretraining", False)
CASES = list(product(FORMATS, [False, True])) if SWEEP else [("neat", True), ("neat, flash", False), PLAIN]
SAVING = {"save_strategy": "steps", "save_steps": 7, "save_total_limit": 9}
ATTEND = "the samples of a pack attend to each other"


@pytest.fixture(scope="module")
def stock(job):
    return cache(lambda name, on_inputs: Packing.of(job, name, on_inputs, stock=True).run().detached())


@pytest.mark.parametrize(("name", "on_inputs"), CASES)
def test_the_training_is_the_stock_hosts(job, stock, said, name, on_inputs):
    packing, host = Packing.of(job, name, on_inputs), stock(name, on_inputs)
    ours = packing.run()
    assert len(host.logged("loss")) == 20
    assert bool(host.logged("eval_loss")) == packing.job.evaluate
    assert host.logged("epoch")[-1] > 1
    assert packing.flash or not FORMATS[name][1] or len(samples_in(ours.batches)) > 3 * len(host.batches)
    assert not [line for line in said if "keep the host's layout" in line]
    assert_laid_out(ours, packing.job.report())
    if not (packing.flash or name == "stream"):  # The host pads a stream's packs twice.
        assert packing.job.report()["stock_positions"] == sum(batch["input_ids"].numel() for batch in host.batches)
    assert_same_training(ours, host)
    if not packing.flash:  # The host is told of the stand-in only after its config has been read.
        assert sum(ATTEND in line for line in said) == (not FORMATS[name][1])


@pytest.mark.parametrize("name", FORMATS if SWEEP else ["neat"])
def test_a_resumed_run_is_the_stock_hosts(job, tmp_path, name):
    records = []
    for is_stock in (False, True):
        first = Packing.of(job, name, keys=SAVING, stock=is_stock)
        first.run()
        resumed = first.resumed(tmp_path / str(is_stock), 7)
        records.append(resumed.run())
        if not is_stock:
            assert_laid_out(records[0], resumed.job.report())
    assert min(records[0].steps) == 7
    assert records[0].flattened
    assert_same_training(*records, resumed=True)


@pytest.mark.parametrize(("name", "on_inputs"), [("neat", True), PLAIN])
def test_the_controls_that_join_a_neat_pack_or_split_a_plain_one_fail(job, stock, monkeypatch, name, on_inputs):
    monkeypatch.setattr("smartpad_plugin.trainer.steps.prober.reading_of", lambda *_: not FORMATS[name][1])
    with pytest.raises(AssertionError, match="loss"):
        assert_same_training(Packing.of(job, name, on_inputs).run(), stock(name, on_inputs))


def test_a_system_prompt_is_computed_once_in_a_step(job, tmp_path):
    start = "Answer with care, and list every item. " * 4
    rows = [{**row, "instruction": start + row["instruction"]} for row in data.instructions(43, scale=4)]
    options = {"data": data.write(tmp_path / "rows.json", rows), "max_length": 768, "steps": 2, "evaluate": False}
    ours, host = (
        Packing.of(job, "neat", stock=each, lora=True, checkpointing=True, **options) for each in (False, True)
    )
    assert_same_training(ours.run(), host.run())
    assert 2 * ours.job.report()["positions"] < ours.job.report()["stock_positions"]


# The hosts themselves fail on the other pairs of family and format, at least without a GPU.
FAMILIES = {
    "llamafactory": [("lfm2", "neat"), ("lfm2", "plain"), ("granitemoehybrid", "plain"), ("qwen3_5", "plain")],
    "axolotl": [("qwen3_5", "neat"), ("gemma3", "neat"), ("qwen3_5", "neat, flash")],
}[HOST]


@pytest.mark.usefixtures("reference_kernels")
@pytest.mark.parametrize(("family", "name"), FAMILIES if SWEEP else FAMILIES[:1])
def test_hybrids_and_towers_train_as_in_the_stock_host(job, tmp_path, family, name):
    """LLaMA-Factory's dense mask keeps a pack's samples apart in attention alone."""
    template = {"template": TEMPLATES.get(family, "chatml")}
    options = {"model": save_family(tmp_path, family), "steps": 3, "llamafactory": template}
    ours, host = (Packing.of(job, name, stock=each, **options) for each in (False, True))
    with standing_in_for_fla() if HOST == "axolotl" else nullcontext():
        assert_same_training(ours.run(), host.run())
    leaks = (HOST, name) == ("llamafactory", "neat")
    assert ours.job.report()["declined"].get("flatten") == (IN_PART if leaks else None)
    assert "skip" not in ours.job.report()["declined"]


@pytest.mark.slow
def test_on_two_ranks(job, assets, tmp_path):
    cases = CASES if SWEEP else CASES[:1]
    jobs = {}
    for (name, on_inputs), is_stock in product(cases, (False, True)):
        # With or without smartpad, accelerate cannot deal a stream's packs out from one rank.
        own = {"accelerator_config": {"dispatch_batches": False}} if name == "stream" else {}
        first = Packing.of(job, name, on_inputs, {"ddp_backend": "gloo", **SAVING, **own}, stock=is_stock)
        jobs[name, on_inputs, is_stock] = first
        if on_inputs:
            jobs[name, "resumed", is_stock] = first.resumed(first.job.folder / "resumed", 7)
    of_trl = list(product(PACKS, [False, True], [False, True])) if SWEEP else [("bfd", False, False)]
    trl_jobs = {
        (case, stock): TrlPacks(assets.model, tmp_path, case[0], stock, *case[1:])
        for case in of_trl
        for stock in (False, True)
    }
    records = run_on_ranks(jobs | trl_jobs, tmp_path)
    for case in of_trl:
        for ours, host in zip(records[case, False], records[case, True], strict=True):
            assert len(ours.batches) < len(host.batches)
            assert_same_training(ours, host, resumed=case[2])
    for name, kind, _ in (key for key in jobs if not key[2]):
        for ours, host in zip(records[name, kind, False], records[name, kind, True], strict=True):
            assert_laid_out(ours, jobs[name, kind, False].job.report())
            assert_same_training(ours, host, resumed=kind == "resumed")
