"""Fewer passes in the real host: twenty steps of eight samples, over epochs that end in a short step.

On two ranks every wrapper, loss and geometry runs in some case. `make test-sweep` runs each combination.
"""

import os
from dataclasses import replace
from functools import cache
from itertools import product

import pytest

from harness import data
from harness.compare import assert_same_rewards, assert_same_training
from harness.hosts import HOST
from harness.models import no_dropout
from harness.ranks import ROOT, run_on_ranks
from harness.vision import with_processor
from tests.hosts.rank_jobs import Fsdp2, WithoutWeights

LOSSES, SIZES = ("summed", "averaged", "dpo"), (1, 2)
WRAPPERS = {"ddp": "DistributedDataParallel", "fsdp2": "FSDPLlamaForCausalLM", "zero3": "DeepSpeedEngine"}
RESUMED = [("ddp", "dpo", 1), ("zero3", "summed", 1)]
DAILY = [*RESUMED, ("ddp", "averaged", 2), ("fsdp2", "averaged", 1)]
CASES = [*(product(WRAPPERS, LOSSES, SIZES) if os.environ.get("SMARTPAD_SWEEP") else DAILY), ("zero2", "summed", 1)]
SAVING = {"save_strategy": "steps", "save_steps": 8, "save_total_limit": 9}


@pytest.fixture(scope="module")
def make(job, assets, tmp_path_factory):
    processed = with_processor(assets.model, tmp_path_factory.mktemp("processor") / "model")
    # Axolotl's Alpaca prompt would make all samples nearly as long as the longest.
    chats = data.write(processed.with_name("chats.json"), [{"messages": row["chosen"]} for row in data.dialogues(43)])

    def make_job(loss, size, **options):
        if loss != "dpo":
            options |= {"data": chats, "chat": True}
        if loss == "averaged":  # LLaMA-Factory averages wherever it finds a processor.
            options |= {"model": processed} if HOST == "llamafactory" else {"averaged": True}
        if options.get("evaluate"):  # As in LLaMA-Factory, which leaves the last step short.
            options["axolotl"] = {"val_set_size": 0.23}
        options |= {"micro_batch": size, "accumulation": 8 // size, "steps": 20}
        return job("dpo" if loss == "dpo" else "sft", learning_rate=0.002 if loss == "dpo" else 0.05, **options)

    return make_job


def resuming(unbroken):
    checkpoint = str(unbroken.folder / "out" / "checkpoint-8")
    keys = {**unbroken.keys, "resume_from_checkpoint": checkpoint}
    return replace(unbroken, folder=unbroken.folder / "resumed", keys=keys)


def assert_merged(ours, stock, loss):
    assert len(stock.logged("loss")) == 20
    assert stock.logged("epoch")[-1] > 3
    assert len(ours.batches) < 0.85 * len(stock.batches)
    assert_same_training(ours, stock)
    if loss == "dpo":
        assert_same_rewards(ours, stock)


@pytest.fixture(scope="module")
def stock(make):
    return cache(lambda loss, size: make(loss, size, stock=True, evaluate=size == 1).run())


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("loss", LOSSES)
def test_on_one_rank_and_after_a_resume(make, stock, loss, size):
    unbroken, host = make(loss, size, keys=SAVING, evaluate=size == 1), stock(loss, size)
    ours = unbroken.run()
    assert len(host.batches) < 20 * 8 // size
    assert host.trainer.model_accepts_loss_kwargs == (loss == "summed")
    assert_merged(ours, host, loss)
    assert max(batch["input_ids"].numel() for batch in ours.layer_batches) <= max(
        -(-batch["input_ids"].shape[1] // 8) * 8 * len(batch["input_ids"]) for batch in host.batches
    )

    resumed = resuming(unbroken).run()
    assert 0 < len(resumed.lengths) < len(ours.lengths)
    assert resumed.lengths == ours.lengths[-len(resumed.lengths) :]
    assert_same_training(resumed, host, resumed=True)


@pytest.mark.parametrize("loss", ["averaged", "dpo"])
def test_the_control_with_the_weights_dropped_fails(make, stock, loss):
    ours = WithoutWeights(make(loss, 2)).run()
    with pytest.raises(AssertionError, match="loss"):
        assert_same_training(ours, stock(loss, 2))


def test_a_number_gives_one_pass_with_lora_and_checkpointing(make):
    options = {"lora": True, "checkpointing": True, "keys": {"smartpad": {"tokens_per_pass": 4096}}}
    ours, host = (replace(make("summed", 1, stock=stock, **options), steps=6).run() for stock in (False, True))
    assert len(ours.batches) == 6
    assert_same_training(ours, host)


def test_a_reward_model(job):
    options = {"micro_batch": 1, "accumulation": 8, "steps": 7, "axolotl": {"pad_to_sequence_len": False}}
    ours, host = (job("rm", learning_rate=0.005, stock=stock, **options).run(no_dropout) for stock in (False, True))
    assert len(ours.batches) < len(host.batches)
    assert_same_training(ours, host)


def test_pretraining(job):
    options = {"micro_batch": 1, "accumulation": 8, "llamafactory": {"packing": False}}
    ours, host = (job("pt" if HOST == "llamafactory" else "stream", stock=s, **options).run() for s in (False, True))
    assert len(ours.batches) < len(host.batches)
    assert_same_training(ours, host)


@pytest.fixture(scope="module")
def on_ranks(make, tmp_path_factory):
    def make_job(wrapper, loss, size, **options):
        keys = {"ddp_backend": "gloo", **options.pop("keys", {})}
        if wrapper.startswith("zero"):
            keys["deepspeed"] = str(ROOT / "configs" / "deepspeed" / f"{wrapper}.json")
        # Counting tokens gathers after each micro-batch, which would hang if ranks ran their passes in other turns.
        job = make(loss, size, keys=keys, arguments={"include_num_input_tokens_seen": "non_padding"}, **options)
        return Fsdp2(job) if wrapper == "fsdp2" else job

    jobs = {"control": WithoutWeights(make_job("ddp", "averaged", 2, evaluate=True))}
    for case in sorted(CASES):  # ZeRO-3 comes last, because Axolotl's process stays set up for it.
        # After an evaluation, ZeRO-3's weights can be read only if the probe has left no trace in its prefetching.
        evaluate = case[0] == "ddp" or case[:2] == ("zero3", "summed")
        jobs["stock", case] = make_job(*case, stock=True, evaluate=evaluate)
        jobs[case] = make_job(*case, keys=SAVING if case in RESUMED else {}, evaluate=evaluate)
        if case in RESUMED:
            jobs["resumed", case] = resuming(jobs[case])
    return run_on_ranks(jobs, tmp_path_factory.mktemp(f"{HOST}-passes"))


@pytest.mark.slow
@pytest.mark.parametrize(("wrapper", "loss", "size"), CASES)
def test_on_two_ranks(on_ranks, wrapper, loss, size):
    for ours, host in zip(on_ranks[wrapper, loss, size], on_ranks["stock", (wrapper, loss, size)], strict=True):
        assert ours.wrapper == WRAPPERS.get(wrapper, "DeepSpeedEngine")
        assert ours.real_tokens != host.real_tokens  # Samples changed rank.
        assert ours.logged("num_input_tokens_seen") == host.logged("num_input_tokens_seen")
        assert sum(ours.output_positions) < 0.9 * host.real_tokens
        assert_merged(ours, host, loss)


@pytest.mark.slow
@pytest.mark.parametrize(("wrapper", "loss", "size"), RESUMED)
def test_on_two_ranks_after_a_resume(on_ranks, wrapper, loss, size):
    case = wrapper, loss, size
    runs = on_ranks["resumed", case], on_ranks[case], on_ranks["stock", case]
    for resumed, unbroken, host in zip(*runs, strict=True):
        assert 0 < len(resumed.batches) < len(unbroken.batches) < len(host.batches)
        assert_same_training(resumed, host, resumed=True)


@pytest.mark.slow
def test_on_two_ranks_the_control_with_the_weights_dropped_fails(on_ranks):
    with pytest.raises(AssertionError, match="loss"):
        assert_same_training(on_ranks["control"][0], on_ranks["stock", ("ddp", "averaged", 2)][0])
