"""The real host on two gloo ranks. `harness.ranks` says which CUDA calls of Axolotl are stood in for."""

from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from harness import data
from harness.compare import assert_same_training, counted, samples_in
from harness.fp8 import MISALIGNED
from harness.hosts import HOST
from harness.models import save_model
from harness.ranks import ROOT, run_on_ranks
from tests.hosts.rank_jobs import (
    ChangesOnRankOne,
    DiffersOnRankOne,
    FlatUnderSdpa,
    Fsdp2,
    LeakOnRankOne,
    MeshOnCpu,
    ReplaysOnRankZero,
)
from tests.hosts.test_calls import MODELS, ROUTED
from tests.hosts.ulysses import Ulysses

ZERO_3 = ROOT / "configs" / "deepspeed" / "zero3.json"

pytestmark = pytest.mark.slow

CASES = [("sft", layout, average) for layout in ("flatten", "regroup") for average in (True, False)]
CASES.append(("dpo", "flatten", False))
REPLAYS = ["on_step_begin", "on_substep_end"]
EXPERTS = MODELS["mixtral"]


@pytest.fixture(scope="module")
def runs(job, assets, tmp_path_factory):
    def make(stage, layout, average, **keys):
        """Only `auto` shares prefixes, after which the ranks' tokens no longer add up to the host's."""
        block = {"batching": layout, "share_prefixes": layout == "auto" and "auto"}
        return job(
            stage,
            stock=layout is None,
            micro_batch=2,
            accumulation=3,
            steps=20,
            learning_rate=0.05 if stage == "sft" else 0.005,
            keys={"ddp_backend": "gloo", **({"smartpad": block} if layout else {}), **keys},
            arguments={"average_tokens_across_devices": average},
        )

    jobs = {(stage, None, average): make(stage, None, average) for stage, _, average in CASES}
    jobs |= {case: make(*case) for case in CASES}
    jobs["unbroken"] = make("sft", "auto", True, save_strategy="steps", save_steps=6, save_total_limit=9)
    checkpoint = jobs["unbroken"].folder / "out" / "checkpoint-6"
    jobs["resumed"] = make("sft", "auto", True, resume_from_checkpoint=str(checkpoint))
    jobs["leak on one rank"] = LeakOnRankOne(make("sft", "auto", True, max_steps=2))
    for layout, substeps in product((None, "auto"), (False, True)):
        evaluated = replace(make("sft", layout, True, max_steps=3), evaluate=True)
        jobs["change", layout, substeps] = ChangesOnRankOne(evaluated, substeps)
    for layout, event in product((None, "auto"), REPLAYS):
        jobs["replay", layout, event] = ReplaysOnRankZero(make("sft", layout, True, max_steps=3), event)
    experts = save_model(tmp_path_factory.mktemp("experts"), data.instructions(43), model_type="mixtral", **EXPERTS)
    for layout in (None, "auto"):
        routed = make("sft", layout, True, max_steps=3, learning_rate=0.01)
        jobs["within calls", layout] = replace(routed, model=experts, micro_batch=4, checkpointing=True, **ROUTED)
    epoch = {"max_steps": -1, "num_train_epochs": 1} if HOST == "llamafactory" else {"max_steps": None, "num_epochs": 1}
    jobs["packed"] = make("sft", None, True, smartpad={"packing": True}, **epoch)
    jobs["packed"] = replace(jobs["packed"], stock=False)
    jobs["plans differ"] = DiffersOnRankOne(make("sft", "auto", True))
    jobs |= {("ulysses", fp8): Ulysses(assets.model, fp8) for fp8 in (False, True)}
    jobs["ulysses", "control"] = Ulysses(assets.model, fp8=True, multiple=16)
    if HOST == "llamafactory":
        jobs["zero2"] = make("sft", "auto", True, max_steps=2, deepspeed=str(ZERO_3.with_name("zero2.json")))
    for name, layout in (("stock", None), ("smartpad", "auto")):
        if HOST == "llamafactory":  # Its environment has DeepSpeed.
            jobs["sharded", name] = make("sft", layout, True, max_steps=4, deepspeed=str(ZERO_3))
        else:
            jobs["sharded", name] = Fsdp2(make("sft", layout, True, max_steps=4))
    if HOST == "axolotl":  # Last, because context parallelism patches the process.
        keys = {"context_parallel": {"size": 2, "backend": "ulysses"}, "max_steps": 3}
        jobs["context", None] = MeshOnCpu(make("sft", None, False, **keys))
        jobs["context", "auto"] = MeshOnCpu(make("sft", "auto", False, **keys, pad_to_multiple_of=80))
        flat = make("sft", "auto", False, **keys, pad_to_multiple_of=16, batch_flattening=True)
        jobs["context", "flat"] = FlatUnderSdpa(MeshOnCpu(flat))
    results = run_on_ranks(jobs, tmp_path_factory.mktemp(f"{HOST}-ranks"))
    for name in ("unbroken", "resumed"):
        results["report", name] = jobs[name].report()
    return results


@pytest.mark.parametrize(("stage", "layout", "average"), CASES)
def test_the_training_is_the_stock_hosts(runs, stage, layout, average):
    for ours, stock in zip(runs[stage, layout, average], runs[stage, None, average], strict=True):
        assert len(ours.logged("loss")) == 20
        assert ours.flattened == (layout == "flatten")
        assert ours.padding < stock.padding
        assert_same_training(ours, stock)


@pytest.mark.parametrize(("stage", "layout", "average"), CASES)
def test_samples_change_rank(runs, stage, layout, average):
    ours, stock = ([record.real_tokens for record in runs[stage, name, average]] for name in (layout, None))
    assert sum(ours) == sum(stock)
    assert ours != stock


@pytest.mark.parametrize("substeps", [False, True])
def test_a_change_on_one_rank_takes_both_along(runs, substeps):
    for ours, stock in zip(runs["change", "auto", substeps], runs["change", None, substeps], strict=True):
        assert {step for step, batch in zip(ours.steps, ours.batches, strict=True) if len(batch["input_ids"]) == 1} == {
            0
        }
        assert_same_training(ours, stock)


@pytest.mark.parametrize("event", REPLAYS)
def test_a_step_that_only_rank_zero_makes_holds_nobody_up(runs, event):
    for ours, stock in zip(runs["replay", "auto", event], runs["replay", None, event], strict=True):
        assert ours.flattened
        assert_same_training(ours, stock)


def test_a_routers_loss_loses_its_padding_within_each_call(runs):
    for ours, stock in zip(runs["within calls", "auto"], runs["within calls", None], strict=True):
        assert {len(batch["input_ids"]) for batch in ours.batches} == {4}
        assert sum(batch["input_ids"].numel() for batch in ours.layer_batches) < 0.9 * sum(4 * n for n in stock.lengths)
        assert_same_training(ours, stock)


def test_ranks_are_balanced(runs):
    def waiting(records):
        first, second = (
            np.bincount(record.steps, [int(batch["attention_mask"].sum()) for batch in record.batches])
            for record in records
        )
        return abs(first - second).sum()

    assert waiting(runs["sft", "flatten", True]) < waiting(runs["sft", None, True]) / 2


def test_resuming_in_the_middle_of_an_epoch(runs):
    for resumed, unbroken in zip(runs["resumed"], runs["unbroken"], strict=True):
        assert unbroken.logged("epoch")[5] % 1
        assert 0 < len(resumed.batches) < len(unbroken.batches)
        assert resumed.flattened
        assert_same_training(resumed, unbroken)


@pytest.mark.parametrize("name", ["unbroken", "resumed"])
def test_the_report_sums_the_ranks(runs, name):
    assert runs["report", name].items() >= counted(runs["unbroken"]).items()


def test_packed_ranks_take_equal_steps_and_see_every_sample_once(runs):
    first, second = runs["packed"]
    assert len(first.batches) == len(second.batches)
    seen = Counter(samples_in(first.batches + second.batches))
    assert seen.total() == 43
    assert seen.keys() == set(samples_in([batch for record in runs["unbroken"] for batch in record.batches]))


def test_the_probe_runs_on_sharded_weights(runs):
    """ZeRO-3 in LLaMA-Factory, and FSDP2 in Axolotl."""
    for ours, stock in zip(runs["sharded", "smartpad"], runs["sharded", "stock"], strict=True):
        assert ours.flattened
        assert ours.wrapper == {"llamafactory": "DeepSpeedEngine", "axolotl": "FSDPLlamaForCausalLM"}[HOST]
        assert_same_training(ours, stock)


def test_each_rank_gets_smartpads_shapes(runs):
    for name in ("unbroken", ("sharded", "smartpad"), *(["zero2"] if HOST == "llamafactory" else [])):
        assert [{length % 16 for length in record.layer_lengths} for record in runs[name]] == [{0}, {0}]
        assert all(
            any(length % 64 for length in record.layer_lengths) for record in runs[name]
        )  # Axolotl's own multiple.


def test_ranks_with_different_plans_all_stop(runs):
    assert ["pad_to_multiple_of is 16 on rank 0 and 32 on rank 1" in said for said in runs["plans differ"]] == [
        True
    ] * 2


@pytest.mark.parametrize(("fp8", "multiple"), [(False, 16), (True, 32)])
def test_ulysses_gives_the_unsharded_logits(runs, fp8, multiple):
    assert runs["ulysses", fp8] == [(multiple, 6, pytest.approx(0, abs=1e-5))] * 2


@pytest.mark.only_axolotl
def test_the_hosts_context_parallelism_gets_aligned_shards(runs):
    for ours, stock in zip(runs["context", "auto"], runs["context", None], strict=True):
        assert {length % 40 for length in ours.layer_lengths} == {0} != {n % 40 for n in stock.layer_lengths}
        assert_same_training(ours, stock)


@pytest.mark.only_axolotl
def test_the_hosts_context_parallelism_is_exact_on_aligned_flat_rows(runs):
    for ours, stock in zip(runs["context", "flat"], runs["context", None], strict=True):
        assert {(len(each["input_ids"]), each["input_ids"].numel() % 8) for each in ours.layer_batches} == {(1, 0)}
        assert sum(ours.layer_lengths) < 0.8 * sum(each["input_ids"].numel() for each in stock.layer_batches)
        assert_same_training(ours, stock)


def test_under_ulysses_16_alone_fails_fp8(runs):
    assert [MISALIGNED in error for error in runs["ulysses", "control"]] == [True, True]


def test_ranks_agree_when_only_one_sees_a_leak(runs):
    assert [record.flattened for record in runs["leak on one rank"]] == [False, False]
    assert all(len(record.logged("loss")) == 2 for record in runs["leak on one rank"])
