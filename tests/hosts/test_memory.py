"""The memory plan in the real host. `make test-sweep` runs each combination on two ranks."""

import os
from itertools import product

import pytest

from harness import data
from harness.compare import assert_same_rewards, assert_same_training
from harness.families import save_family
from harness.foretold import forecast_of
from harness.hosts import HOST
from harness.models import save_model
from harness.ranks import ROOT, run_on_ranks
from harness.small_gpu import SmallGpu
from harness.watch import in_probe
from smartpad_plugin import ConfigError, SmartPadError, read_only
from tests.hosts.memory_jobs import KEPT, Counted, OnTheLowestRung, Overlapping, ShortOnRankOne
from tests.hosts.rank_jobs import Fsdp2

ROOMY = {"smartpad": {"memory_limit": "1GB"}}
# Without a limit. Axolotl's long common prompt would otherwise fit into a third of the memory anyway.
UNSHARED = {"smartpad": {"share_prefixes": False}}
RUNS = [2 - kept / 2 for kept in KEPT]
DAILY = [("ddp", "sft", True), ("fsdp2", "dpo", False), ("zero3", "sft", False)]
EVERY = list(product(["ddp", "fsdp2", "zero3"], ["sft", "dpo"], [False, True]))
CASES = EVERY if os.environ.get("SMARTPAD_SWEEP") else DAILY
PACKED = {"llamafactory": {"neat_packing": True}, "axolotl": {"sample_packing": True}}


@pytest.fixture(scope="module")
def make(job):
    def make_job(stage="sft", keys=(), **options):
        options = {"steps": len(KEPT), "micro_batch": 2, "checkpointing": True, "learning_rate": 0.005, **options}
        return job(stage, keys={**ROOMY, **dict(keys)} if not options.get("stock") else dict(keys), **options)

    return make_job


def without_the_reference(runs, stage, lora):
    """Under LoRA the trained model is also the reference, which runs once more."""
    return [each - (stage == "dpo" and lora) for each in runs]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_with_no_some_and_all_layers_kept(make, stage, lora):
    ours, runs = Counted(make(stage, lora=lora), scripted=True).run()
    assert without_the_reference(runs, stage, lora) == RUNS
    assert_same_training(ours, make(stage, lora=lora, stock=True).run())


@pytest.mark.parametrize("name", ["packing", "kto", *["grpo"] * (HOST == "axolotl")])
def test_packs_and_the_hosts_own_batches_are_computed_once_with_room(make, name):
    options = {"lora": True, **(PACKED if name == "packing" else {"stage": name})}
    ours, stock = make(**options), make(stock=True, **options).run()
    record = ours.run()
    assert ours.report()["level"] == ("step" if name == "packing" else "call")
    assert ours.report()["recomputed_share"] < 0.3
    if name == "grpo":  # Its loss is zero but for rounding.
        record.history, stock.history = (
            [{**each, "loss": 1} for each in own.trainer.state.log_history] for own in (record, stock)
        )
    assert_same_training(record, stock)


LONG = {
    "sft": {},
    "lora": {"lora": True},
    "dpo": {"stage": "dpo", "lora": True},
    "packs": PACKED,
    **({"qlora": {"lora": True, "axolotl": {"adapter": "qlora", "load_in_4bit": True}}} if HOST == "axolotl" else {}),
}


@pytest.mark.parametrize("name", LONG)
def test_with_mlps_in_tiles_and_inputs_in_host_ram(make, name):
    ours, counts = OnTheLowestRung(make(steps=2, **LONG[name])).run()
    assert counts["tiles"] > counts["offloaded"] == 2 * len(ours.batches)
    assert_same_training(ours, make(steps=2, stock=True, **LONG[name]).run())


@pytest.mark.only_llamafactory
def test_frozen_layers_that_the_host_does_not_checkpoint_are_checkpointed_to_fit(make, tmp_path):
    """Only the first layer trains, so the gradient passes through all others."""
    rows = data.instructions(8, scale=40)
    model = save_model(tmp_path / "model", rows, num_hidden_layers=8, intermediate_size=256)
    options = {"model": model, "data": data.write(tmp_path / "rows.json", rows), "micro_batch": 1, "steps": 2}
    options |= {"llamafactory": {"finetuning_type": "freeze", "freeze_trainable_layers": -1}}
    with SmallGpu() as gpu:
        stock = make(stock=True, **options).run().detached()
    ours = make(keys={"smartpad": {"memory_limit": gpu.most // 2}}, **options)
    assert_same_training(ours.run(), stock)
    assert ours.report()["recomputed_share"] > 0.25


def test_a_tower_keeps_its_layers_too(job, tmp_path):
    model, runs = save_family(tmp_path / "model", "qwen2_vl"), []
    own = {"llamafactory": {"freeze_vision_tower": False}, "model": model, "checkpointing": True, "micro_batch": 2}

    def count(trainer):
        norm = trainer.model.model.visual.blocks[0].norm1
        norm.register_forward_pre_hook(
            read_only(lambda *_: None if in_probe() else runs[-1].append(trainer.state.global_step))
        )

    records = []
    for keys in ({"smartpad": {"checkpointing": "host", "memory_limit": "1GB"}}, ROOMY):
        runs.append([])
        records.append(job("vision", keys=keys, **own).run(count))
    assert runs[0].count(2) == 2 * runs[1].count(2) > 0
    assert_same_training(records[1], job("vision", stock=True, **own).run())


def test_a_bad_limit_stops_the_run_before_the_weights_load(make, tmp_path):
    with pytest.raises(ConfigError, match=r"smartpad\.memory_limit"):
        make(keys={"smartpad": {"memory_limit": "20 apples"}}, model=tmp_path / "no such model").run()


@pytest.mark.parametrize("lora", [False, True])
def test_plan_foresees_whether_the_longest_sample_fits_and_what_is_recomputed(make, tmp_path, lora):
    rows = data.instructions(24, scale=40)
    shape = {"hidden_size": 96, "intermediate_size": 336, "num_hidden_layers": 6}
    options = {"model": save_model(tmp_path / "model", rows, **shape), "data": data.write(tmp_path / "rows.json", rows)}
    options |= {"lora": lora, "optimizer": "adamw_torch", "micro_batch": 1, "accumulation": 8, "steps": 3}

    def planned(limit):
        run = make(keys={"smartpad": {"memory_limit": limit}}, **options)
        return run, forecast_of(run.write_config(), tmp_path)["data"]["memory"]

    needed = planned("auto")[1]["longest_bytes"]
    run, found = planned(int(0.6 * needed))
    assert found["longest_fits"] is False
    with pytest.raises(
        SmartPadError, match={"llamafactory": "Lower `cutoff_len`", "axolotl": "Lower `sequence_len`"}[HOST]
    ):
        run.run()
    run, found = planned(int(1.5 * needed))
    run.run()
    assert found["longest_fits"]
    assert run.report()["recomputed_share"] > 0
    if HOST == "llamafactory":  # Axolotl's config does not show that it runs on a CPU, so the plan is a GPU's.
        assert run.report()["recomputed_share"] == pytest.approx(found["recomputed_share"], abs=0.3)


@pytest.fixture(scope="module")
def on_ranks(make, tmp_path_factory):
    folder = tmp_path_factory.mktemp(f"{HOST}-memory")
    equal = data.write(folder / "equal.json", data.instructions(1) * 40)

    shape = {"num_hidden_layers": 8, "hidden_size": 96, "intermediate_size": 96}
    deep = {"model": save_model(folder / "deep", data.instructions(43), **shape), "steps": 6}

    def make_job(wrapper, stage, lora, **options):
        keys = {"ddp_backend": "gloo", **options.pop("keys", {})}
        keys |= {"deepspeed": str(ROOT / "configs" / "deepspeed" / "zero3.json")} if wrapper == "zero3" else {}
        job = make(stage, keys, lora=lora, **options)
        return Fsdp2(job) if wrapper == "fsdp2" else job

    def short(stage, redoes=True):
        options = {"micro_batch": 8, "accumulation": 1, "checkpointing": False, "steps": 3}
        ours = make_job("ddp", stage, False, keys=UNSHARED, **options)
        return ShortOnRankOne(ours, make_job("ddp", stage, False, stock=True, **options), redoes)

    jobs = {("short", stage): short(stage) for stage in ("sft", "dpo")}
    jobs["overlapping"] = Overlapping(make_job("ddp", "sft", False, data=equal))
    jobs["stock", "overlapping"] = make_job("ddp", "sft", False, data=equal, stock=True)
    for case in CASES:  # ZeRO-3 comes last, because Axolotl's process stays set up for it.
        jobs["stock", case] = make_job(*case, stock=True)
        jobs[case] = Counted(make_job(*case), scripted=True)
        if case in DAILY:
            jobs["lowest", case] = OnTheLowestRung(make_job(*case))
            jobs["roomy", case] = Counted(make_job(*case, **deep))
            jobs["roomy stock", case] = make_job(*case, stock=True, **deep)
    return run_on_ranks(jobs, folder, seconds=600)


@pytest.mark.slow
@pytest.mark.parametrize(("wrapper", "stage", "lora"), CASES)
def test_on_two_ranks(on_ranks, wrapper, stage, lora):
    """Ranks that share weights keep the same layers."""
    case = wrapper, stage, lora
    for rank, ((ours, runs), stock) in enumerate(zip(on_ranks[case], on_ranks["stock", case], strict=True)):
        assert without_the_reference(runs, stage, lora) == ([1] * len(KEPT) if (wrapper, rank) == ("ddp", 0) else RUNS)
        assert_same_training(ours, stock)


@pytest.mark.slow
@pytest.mark.parametrize("case", DAILY, ids=str)
def test_on_two_ranks_with_room_layers_are_kept(on_ranks, case):
    for (ours, runs), stock in zip(on_ranks["roomy", case], on_ranks["roomy stock", case], strict=True):
        assert min(runs) <= (1 if case[0] == "ddp" else min(runs[0] - 0.4, 1.4)), runs
        assert_same_training(ours, stock)


@pytest.mark.slow
@pytest.mark.parametrize("case", DAILY, ids=str)
def test_on_two_ranks_only_those_with_all_weights_tile_and_offload(on_ranks, case):
    for (ours, counts), stock in zip(on_ranks["lowest", case], on_ranks["stock", case], strict=True):
        assert counts.keys() == ({"tiles", "offloaded"} if case[0] == "ddp" else set())
        assert_same_training(ours, stock)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_a_rank_that_runs_out_redoes_its_share_alone(on_ranks, stage):
    for rank, (ours, stock, refusals) in enumerate(on_ranks["short", stage]):
        assert bool(refusals) == bool(rank)
        assert_same_training(ours, stock)
        if stage == "dpo":
            assert_same_rewards(ours, stock)


@pytest.mark.slow
def test_the_control_without_the_redo_fails(make, tmp_path):
    options = {"micro_batch": 8, "accumulation": 1, "checkpointing": False, "steps": 1}
    ours, stock = (make(keys={"ddp_backend": "gloo", **UNSHARED}, stock=stock, **options) for stock in (False, True))
    status, printed = run_on_ranks({}, tmp_path, fatal=ShortOnRankOne(ours, stock, redoes=False), seconds=300)["fatal"]
    assert status
    assert "OutOfMemoryError" in printed


@pytest.mark.slow
def test_large_gradients_are_synced_within_a_routine_last_pass(on_ranks):
    for (ours, overlapped), stock in zip(on_ranks["overlapping"], on_ranks["stock", "overlapping"], strict=True):
        assert (overlapped[0], overlapped[-1]) == (False, True)
        assert_same_training(ours, stock)
