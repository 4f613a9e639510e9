"""The real host on two gloo ranks. `harness.ranks` says which CUDA calls of Axolotl are stood in for."""

import pytest

from harness.compare import assert_same_training
from harness.hosts import HOST
from harness.ranks import ROOT, run_on_two_ranks
from tests.hosts.rank_jobs import Fsdp2, LeakOnRankOne

ZERO_3 = ROOT / "configs" / "deepspeed" / "zero3.json"

pytestmark = pytest.mark.slow

CASES = [("sft", layout, average) for layout in ("flatten", "regroup") for average in (True, False)]
CASES.append(("dpo", "flatten", False))


@pytest.fixture(scope="module")
def runs(job, tmp_path_factory):
    def make(stage, layout, average, **keys):
        return job(
            stage,
            stock=layout is None,
            micro_batch=2,
            accumulation=3,
            steps=20,
            learning_rate=0.05 if stage == "sft" else 0.005,
            keys={"ddp_backend": "gloo", **({"smartpad": {"batching": layout}} if layout else {}), **keys},
            arguments={"average_tokens_across_devices": average},
        )

    jobs = {(stage, None, average): make(stage, None, average) for stage, _, average in CASES}
    jobs |= {case: make(*case) for case in CASES}
    jobs["unbroken"] = make("sft", "auto", True, save_strategy="steps", save_steps=6, save_total_limit=9)
    checkpoint = jobs["unbroken"].folder / "out" / "checkpoint-6"
    jobs["resumed"] = make("sft", "auto", True, resume_from_checkpoint=str(checkpoint))
    jobs["leak on one rank"] = LeakOnRankOne(make("sft", "auto", True, max_steps=2))
    for name, layout in (("stock", None), ("smartpad", "auto")):
        if HOST == "llamafactory":  # Its environment has DeepSpeed.
            jobs["sharded", name] = make("sft", layout, True, max_steps=4, deepspeed=str(ZERO_3))
        else:
            jobs["sharded", name] = Fsdp2(make("sft", layout, True, max_steps=4))
    return run_on_two_ranks(jobs, tmp_path_factory.mktemp(f"{HOST}-ranks"))


@pytest.mark.parametrize(("stage", "layout", "average"), CASES)
def test_the_training_is_the_stock_hosts(runs, stage, layout, average):
    for ours, stock in zip(runs[stage, layout, average], runs[stage, None, average], strict=True):
        assert len(ours.logged("loss")) == 20
        assert ours.flattened == (layout == "flatten")
        assert ours.padding < stock.padding
        assert_same_training(ours, stock)


@pytest.mark.parametrize(("stage", "layout", "average"), CASES)
def test_samples_change_rank_only_where_they_keep_their_weight(runs, stage, layout, average):
    ours, stock = ([record.real_tokens for record in runs[stage, name, average]] for name in (layout, None))
    assert sum(ours) == sum(stock)
    assert (ours != stock) == (average or stage == "dpo")


def test_ranks_are_balanced(runs):
    def waiting(records):
        first, second = ([int(batch["attention_mask"].sum()) for batch in record.batches] for record in records)
        return sum(abs(a - b) for a, b in zip(first, second, strict=True))

    assert waiting(runs["sft", "flatten", True]) < waiting(runs["sft", None, True]) / 2


def test_resuming_in_the_middle_of_an_epoch(runs):
    for resumed, unbroken in zip(runs["resumed"], runs["unbroken"], strict=True):
        assert unbroken.logged("epoch")[5] % 1
        assert 0 < len(resumed.batches) < len(unbroken.batches)
        assert resumed.flattened
        assert_same_training(resumed, unbroken)


def test_the_probe_runs_on_sharded_weights(runs):
    """ZeRO-3 in LLaMA-Factory, and FSDP2 in Axolotl."""
    for ours, stock in zip(runs["sharded", "smartpad"], runs["sharded", "stock"], strict=True):
        assert ours.flattened
        assert ours.wrapper == {"llamafactory": "DeepSpeedEngine", "axolotl": "FSDPLlamaForCausalLM"}[HOST]
        assert_same_training(ours, stock)


def test_ranks_agree_when_only_one_sees_a_leak(runs):
    assert [record.flattened for record in runs["leak on one rank"]] == [False, False]
    assert all(len(record.logged("loss")) == 2 for record in runs["leak on one rank"])
