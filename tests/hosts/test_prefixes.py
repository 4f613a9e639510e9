"""Shared prefixes in Qwen3.5, and `batching: group_by_prefix`, in the real host."""

from dataclasses import replace

import pytest

from harness import data
from harness.compare import assert_same_rewards, assert_same_training, samples_in
from harness.conversations import agent_traces, reasoning
from harness.families import TEMPLATES, save_family
from harness.foretold import forecast_of
from harness.hosts import HOST, ONE_EPOCH
from harness.ranks import run_on_ranks
from smartpad_plugin import ConfigError
from tests.hosts.rank_jobs import OnReferenceKernels

CASES = ["sft", "dpo"]
GROUPED = {"smartpad": {"batching": "group_by_prefix", "tokens_per_pass": 8192}}
TURNS = 48


@pytest.fixture(scope="module")
def hybrid(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    model, start = (
        save_family(folder / "model", "qwen3_5"),
        " ".join(row["instruction"] for row in data.instructions(4)),
    )
    pairs = [{**row, "instruction": f"{start} {row['instruction']}"} for row in data.preferences(16)]
    files = {"sft": agent_traces(16, tools=2), "dpo": pairs}
    files = {stage: data.write(folder / f"{stage}.json", rows) for stage, rows in files.items()}

    def make(stage, stock=False, **keys):
        options = {"micro_batch": 2, "accumulation": 2, "steps": 2, "learning_rate": 0.002, "max_length": 2048}
        options |= {"lora": stage == "dpo", "checkpointing": True, "chat": stage == "sft", "stock": stock}
        keys |= {} if stock else {"smartpad": {"tokens_per_pass": 8192}}
        own = {"template": TEMPLATES["qwen3_5"]}
        return OnReferenceKernels(job(stage, model=model, data=files[stage], keys=keys, llamafactory=own, **options))

    return make


def assert_shares(ours, stock, stage):
    assert ours.real_tokens < 0.7 * stock.real_tokens
    assert_same_training(ours, stock)
    if stage == "dpo":
        assert_same_rewards(ours, stock)


@pytest.mark.parametrize("stage", CASES)
def test_qwen_trains_as_in_the_stock_host_on_fewer_tokens(hybrid, stage):
    assert_shares(hybrid(stage).run(), hybrid(stage, stock=True).run(), stage)


@pytest.fixture(scope="module")
def turns(job, tmp_path_factory):
    rows = data.write(tmp_path_factory.mktemp("turns") / "turns.json", reasoning(TURNS))

    def make(settings, **keys):
        keys |= settings | ONE_EPOCH[HOST]
        return job(data=rows, chat=True, micro_batch=2, accumulation=4, max_length=2048, keys=keys)

    return make


def test_grouping_shares_more_and_plan_foresees_that(turns, tmp_path):
    shuffled, grouped = turns({"smartpad": {"tokens_per_pass": 8192}}), turns(GROUPED)
    seen = [sorted(samples_in(job.run().batches)) for job in (shuffled, grouped)]
    before, after = shuffled.report(), grouped.report()
    assert seen[0] == seen[1]
    assert after["last_step"] == before["last_step"]
    assert after["shared_tokens"] > 1.5 * before["shared_tokens"]
    found = forecast_of(grouped.write_config(), tmp_path)["data"]
    expected = next(layout for layout in found["layouts"] if layout["layout"] == found["expected"])
    assert expected["shared_token_share"] == pytest.approx(after["shared_tokens"] / after["real_tokens"], abs=0.05)
    assert not expected["same_loss_curve"]


REFUSED = {
    "llamafactory": ["streaming", "packing", "disable_shuffling"],
    "axolotl": ["streaming", "sample_packing", "curriculum_sampling"],
}


@pytest.mark.parametrize("key", REFUSED[HOST])
def test_grouping_is_refused_before_the_weights_load(turns, tmp_path, key):
    job = turns(GROUPED, **{key: True})
    with pytest.raises(ConfigError, match=f"group_by_prefix` cannot work with `{key}`"):
        replace(job, model=tmp_path / "no such model", keys=job.keys | {"max_steps": 2}).run()


@pytest.fixture(scope="module")
def on_ranks(hybrid, turns, tmp_path_factory):
    keys = {"ddp_backend": "gloo", "ddp_find_unused_parameters": HOST == "axolotl"}  # It trains the idle tower.
    jobs = {(stage, stock): hybrid(stage, stock, **keys) for stage in CASES for stock in (False, True)}
    grouped = jobs["grouped"] = turns(GROUPED, ddp_backend="gloo", save_strategy="steps", save_steps=1)
    resuming = {"resume_from_checkpoint": str(grouped.folder / "out" / "checkpoint-1")}
    jobs["resumed"] = replace(grouped, folder=grouped.folder / "resumed", keys=grouped.keys | resuming)
    return run_on_ranks(jobs, tmp_path_factory.mktemp(f"{HOST}-prefixes"))


@pytest.mark.slow
@pytest.mark.parametrize("stage", CASES)
def test_qwen_on_two_ranks(on_ranks, stage):
    for ours, stock in zip(on_ranks[stage, False], on_ranks[stage, True], strict=True):
        assert_shares(ours, stock, stage)


@pytest.mark.slow
def test_two_ranks_see_each_sample_once_and_resume_exactly(on_ranks):
    seen = [sample for record in on_ranks["grouped"] for sample in samples_in(record.batches)]
    assert len(set(seen)) == len(seen) == TURNS
    assert sum(record.real_tokens for record in on_ranks["grouped"]) < 0.55 * sum(map(len, seen))
    for resumed, unbroken in zip(on_ranks["resumed"], on_ranks["grouped"], strict=True):
        assert samples_in(resumed.batches) == samples_in(unbroken.batches[unbroken.steps.index(1) :])
        assert_same_training(resumed, unbroken, resumed=True)
