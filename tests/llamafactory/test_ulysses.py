"""smartpad's Ulysses in the stock host, against the unsharded stock host on as many gloo ranks.

`make test` starts two ranks under torchrun. `make test-sweep` adds four ranks, and the other launchers.
"""

import os
from dataclasses import replace
from functools import cache

import pytest

from harness import data
from harness.compare import assert_same_rewards, assert_same_training
from harness.foretold import assert_as_forecast, forecast_of
from harness.hosts import ONE_EPOCH
from harness.models import save_model
from harness.ranks import ROOT, run_on_ranks
from harness.vision import with_processor
from tests.hosts.memory_jobs import OnTheLowestRung
from tests.hosts.rank_jobs import FromFile, UnderCudasRule, WithFlash, WithoutExchange

pytestmark = pytest.mark.slow

ZERO = {name: {"deepspeed": str(ROOT / "configs" / "deepspeed" / f"{name}.json")} for name in ("zero2", "zero3")}
SAVING = {"save_strategy": "steps", "save_steps": 2}
# 9 heads and 3 KV heads, which no degree here divides. The other model has 12 and 4, and `narrow` has 4 and 1.
CASES = {
    "sft": {"model": "odd", "evaluate": True, "keys": SAVING},
    "dpo": {"stage": "dpo", "model": "odd", "evaluate": True, "lora": True, "checkpointing": True},
    "zero2": {"model": "averaged", "keys": ZERO["zero2"], "accumulation": 1, "checkpointing": True},
    "zero3": {"stage": "dpo", "model": "narrow", "keys": ZERO["zero3"]},
    "neat packing": {"keys": {"neat_packing": True}, "max_length": 192, "accumulation": 2, "evaluate": True},
}
MORE = {
    "limited": {"model": "odd", "evaluate": True, "ours": {"smartpad": {"memory_limit": "1GB"}}},
    "packing": {"keys": {"packing": True, "train_on_prompt": True}, "max_length": 192, "accumulation": 2},
    "packed zero3": {"keys": {"neat_packing": True, **ZERO["zero3"]}, "max_length": 192, "micro_batch": 1},
    "pt": {"stage": "pt", "max_length": 100, "model": "narrow"},
    "full logits": {"ours": {"smartpad": {"skip_unlabelled": False, "tokens_per_pass": None}}},
    "zero3 sft": {"model": "odd", "keys": ZERO["zero3"], "lora": True},
}
LAUNCHES = {("torchrun", 2): [(name, 2) for name in CASES]}
if os.environ.get("SMARTPAD_SWEEP"):
    LAUNCHES["torchrun", 2] += [(name, 2) for name in MORE]
    LAUNCHES["torchrun", 4] = [(name, degree) for name in ("sft", "dpo", "zero3") for degree in (2, 4)]
    LAUNCHES["accelerate", 2] = [("sft", 2), ("dpo", 2)]
    LAUNCHES["deepspeed", 2] = [("sft", 2), ("zero2", 2), ("zero3", 2)]


@pytest.fixture(scope="module")
def launch(job, assets, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("models"), data.instructions(43)
    models = {
        "odd": save_model(folder / "odd", rows, hidden_size=72, num_attention_heads=9, num_key_value_heads=3),
        "narrow": save_model(folder / "narrow", rows, num_attention_heads=4, num_key_value_heads=1),
        "averaged": with_processor(assets.model, folder / "averaged"),
    }

    def make(name, degree):
        """Five steps go past the end of an epoch, whose last step is short."""
        options = {"micro_batch": 2, "accumulation": 4, "steps": 5, "learning_rate": 0.003, **(CASES | MORE)[name]}
        ours = {"sequence_parallel_size": degree, **options.pop("ours", {})}
        options["keys"] = {"ddp_backend": "gloo", **options.get("keys", {}), **(ours if degree > 1 else {})}
        return job(stock=degree == 1, **options | {"model": models.get(options.get("model"), assets.model)})

    @cache
    def run(launcher, ranks):
        cases = LAUNCHES[launcher, ranks]
        jobs = {(name, each): make(name, each) for name, degree in cases for each in (1, degree)}
        unbroken = jobs["sft", 2]
        resuming = {**unbroken.keys, "resume_from_checkpoint": str(unbroken.folder / "out" / "checkpoint-2")}
        jobs["resumed"] = replace(unbroken, folder=unbroken.folder / "resumed", keys=resuming)
        if (launcher, ranks) == ("torchrun", 2):
            jobs |= {("no exchange", blind): WithoutExchange(make("sft", 2), blind) for blind in (True, False)}
            jobs["lowest rung"] = OnTheLowestRung(make("limited", 2))
            jobs["flash"] = WithFlash(make("sft", 2))
            keys = {"ddp_backend": "gloo", "fp8": True, "alst_ulysses_degree": 2}
            jobs["fp8"] = UnderCudasRule(job(micro_batch=1, steps=2, keys=keys))
            jobs["fp8 zero3"] = UnderCudasRule(job(micro_batch=1, steps=2, keys=keys | ZERO["zero3"]))
            keys = {"ddp_backend": "gloo", "sequence_parallel_size": 2}
            jobs["file"] = FromFile(**vars(job(keys=keys)), name="qwen2_5_7b_ulysses4.yaml")
            for degree in (1, 2):
                keys = {"ddp_backend": "gloo", "sequence_parallel_size": degree, **ONE_EPOCH["llamafactory"]}
                jobs["epoch", degree] = job(micro_batch=2, accumulation=3, keys=keys)
        records = run_on_ranks(jobs, tmp_path_factory.mktemp("ulysses"), launcher, seconds=900, ranks=ranks)
        return records | {"jobs": jobs}

    return run


def assert_sharded(record, degree):
    """A rank's layers get a stretch of the row, which may start within a sample."""
    assert {len(batch["input_ids"]) for batch in record.layer_batches} == {1}
    for given, batch in zip(record.batches, record.layer_batches, strict=False):
        assert len(given["input_ids"]) > 1 or degree * batch["input_ids"].numel() <= given["input_ids"].numel() + 64


@pytest.mark.parametrize(
    ("launcher", "ranks", "name", "degree"), [(*each, *case) for each, cases in LAUNCHES.items() for case in cases]
)
def test_the_training_is_the_unsharded_stock_hosts(launch, launcher, ranks, name, degree):
    runs = launch(launcher, ranks)
    assert any(batch["position_ids"][0, 0] > 0 for batch in runs[name, degree][1].layer_batches)
    largest = max(batch["input_ids"].numel() for stock in runs[name, 1] for batch in stock.layer_batches)
    for ours, stock in zip(runs[name, degree], runs[name, 1], strict=True):
        assert_sharded(ours, degree)
        assert degree * max(ours.layer_lengths) < 1.2 * largest + 8 * degree
        assert_same_training(ours, stock)
        if CASES.get(name, {}).get("stage") == "dpo":
            assert_same_rewards(ours, stock)


@pytest.mark.parametrize("each", LAUNCHES, ids=str)
def test_a_resume_after_a_short_step_and_the_report(launch, each):
    runs = launch(*each)
    for resumed, unbroken, stock in zip(runs["resumed"], runs["sft", 2], runs["sft", 1], strict=True):
        assert len({stock.steps.count(step) for step in stock.steps}) > 1
        assert 0 < len(resumed.batches) < len(unbroken.batches)
        assert_same_training(resumed, stock, resumed=True)
    assert runs["jobs"]["sft", 2].report()["real_tokens"] == sum(stock.real_tokens for stock in runs["sft", 1])


def test_shards_run_in_tiles_with_their_inputs_in_host_ram(launch):
    runs = launch("torchrun", 2)
    for (ours, counts), stock in zip(runs["lowest rung"], runs["sft", 1], strict=True):
        assert_sharded(ours, 2)
        assert counts.keys() == {"tiles", "offloaded"}
        assert_same_training(ours, stock)


def test_flash_attention_gets_the_whole_row_for_its_heads(launch):
    runs = launch("torchrun", 2)
    assert runs["flash"][0].layer_lengths == runs["sft", 2][0].layer_lengths
    assert_same_training(runs["flash"][0], runs["sft", 1][0])


def test_the_control_without_the_exchange_fails_and_the_probe_finds_it(launch):
    runs = launch("torchrun", 2)
    with pytest.raises(AssertionError, match="loss"):
        assert_same_training(runs["no exchange", True][0], runs["sft", 1][0])
    assert_same_training(runs["no exchange", False][0], runs["sft", 1][0])


@pytest.mark.parametrize("name", ["fp8", "fp8 zero3", "file"])
def test_each_ranks_stretch_is_aligned(launch, name):
    for ours in launch("torchrun", 2)[name]:
        assert_sharded(ours, 2)
        assert {length % (8 if name == "file" else 16) for length in ours.layer_lengths} == {0}
        assert all(0 < loss < 10 for loss in ours.logged("loss"))


@pytest.mark.parametrize("degree", [1, 2])
def test_plan_foretells_an_epoch_on_two_ranks(launch, tmp_path, degree):
    epoch = launch("torchrun", 2)["jobs"]["epoch", degree]
    assert_as_forecast(forecast_of(epoch.write_config(), tmp_path, world_size=2), epoch.report())
