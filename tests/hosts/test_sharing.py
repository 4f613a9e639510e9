"""Shared prefixes in the real host: twenty steps in fp32, over epochs that end in a short step.

On two ranks SFT and DPO run. `make test-sweep` adds the other losses, and ZeRO-3.
"""

import os
from dataclasses import replace
from functools import cache

import pytest

from harness import data
from harness.compare import assert_same_rewards, assert_same_training
from harness.hosts import HOST
from harness.ranks import ROOT, run_on_ranks
from smartpad_plugin import read_only
from tests.hosts.rank_jobs import WithoutDropout

LOSSES = {
    "sft": {"stage": "sft", "chat": True, "learning_rate": 0.05},
    "dpo": {"stage": "dpo"},
    "dpo with LoRA": {"stage": "dpo", "lora": True, "checkpointing": True, "evaluate": True, "learning_rate": 0.02},
    "rm": {"stage": "rm", "axolotl": {"pad_to_sequence_len": False}},
}
LOSSES |= {
    "llamafactory": {name: {"stage": "dpo", "keys": {"pref_loss": name}} for name in ("orpo", "simpo")},
    "axolotl": {
        "orpo": {"stage": "orpo"},
        "simpo": {"stage": "dpo", "keys": {"rl": "simpo", "simpo_gamma": 0.5, "cpo_alpha": 0.0}},
        "simpo with a loss over the chosen tokens": {"stage": "dpo", "keys": {"rl": "simpo", "simpo_gamma": 0.5}},
    },
}[HOST]
ON_TWO_RANKS = [("sft", "ddp"), ("dpo", "ddp")]
if os.environ.get("SMARTPAD_SWEEP"):
    ON_TWO_RANKS += [("rm", "ddp"), ("orpo", "ddp"), ("simpo", "ddp"), ("dpo", "zero3")]


@pytest.fixture(scope="module")
def make(job, tmp_path_factory):
    """Every prompt begins with one of two long texts, so the rows of a pair share more than the pairs do."""
    folder, pairs = tmp_path_factory.mktemp("sharing"), data.preferences(27)
    starts = [" ".join(row["instruction"] for row in data.instructions(5, seed)) for seed in (1, 2)]
    pairs = [{**row, "instruction": f"{starts[index % 2]} {row['instruction']}"} for index, row in enumerate(pairs)]
    dialogues = data.as_dialogues(pairs)
    sets = {"dpo": pairs, "orpo": dialogues, "sft": [{"messages": row["chosen"]} for row in dialogues]}
    sets["rm"] = [{**row, "instruction": "Rate.", "input": row["instruction"]} for row in pairs]
    # After a short micro-batch, TRL's trainer for SimPO logs the rewards of only the first pairs of each pass.
    sets["simpo"] = pairs[:24] if HOST == "axolotl" else pairs
    files = {stage: data.write(folder / f"{stage}.json", rows) for stage, rows in sets.items()}

    def make_job(loss, **options):
        options = {"micro_batch": 2, "accumulation": 2, "steps": 20, "learning_rate": 0.002, **LOSSES[loss], **options}
        return job(data=files["simpo" if loss == "simpo" else options["stage"]], **options)

    return make_job


@pytest.fixture(scope="module")
def stock(make):
    return cache(lambda loss: WithoutDropout(make(loss, stock=True)).run())


def assert_same(ours, host, loss):
    assert len(host.logged("loss")) == 20
    assert_same_training(ours, host)
    if loss not in ("sft", "rm"):
        assert_same_rewards(ours, host)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_training_is_the_stock_hosts_on_fewer_tokens(make, stock, loss):
    job, host = make(loss), stock(loss)
    ours = WithoutDropout(job).run()
    assert ours.real_tokens < 0.75 * host.real_tokens
    assert_same(ours, host, loss)
    report = job.report()
    assert (report["real_tokens"], report["shared_tokens"]) == (host.real_tokens, host.real_tokens - ours.real_tokens)


@pytest.mark.parametrize("loss", ["sft", "dpo"])
def test_the_control_in_which_one_branch_sees_another_fails(make, stock, join_branches, loss):
    join_branches(unnoticed=True)
    with pytest.raises(AssertionError, match="loss"):
        assert_same_training(make(loss).run(), stock(loss))


def test_the_reference_model_shares_too_and_both_make_logits_only_for_answers(make):
    seen = {"layers": [], "output": []}

    def watch_reference(trainer):
        def note(part, states):
            if trainer.state.global_step:
                seen[part].append(states.shape[:-1].numel())

        trainer.ref_model.model.layers[0].mlp.register_forward_pre_hook(
            read_only(lambda _, args: note("layers", args[0]))
        )
        trainer.ref_model.lm_head.register_forward_pre_hook(read_only(lambda _, args: note("output", args[0])))

    ours = make("dpo", steps=4).run(watch_reference)
    first = ours.steps.count(0)
    assert seen == {"layers": ours.layer_lengths[first:], "output": ours.output_positions[first:]}
    assert sum(ours.output_positions) < 0.6 * ours.real_tokens
    # The rows that the logits are spread over hold only the token before the answer, and the answer.
    assert sum(int((batch["attention_mask"].sum(1) - 1).sum()) for batch in ours.batches) <= sum(ours.output_positions)


@pytest.fixture(scope="module")
def on_ranks(make, tmp_path_factory):
    jobs = {}
    for loss, wrapper in ON_TWO_RANKS:  # ZeRO-3 comes last, because Axolotl's process stays set up for it.
        job = make(loss)
        sharding = {"deepspeed": str(ROOT / "configs" / "deepspeed" / "zero3.json")} if wrapper == "zero3" else {}
        job = replace(job, keys={**job.keys, **sharding, "ddp_backend": "gloo"})
        for stock in (True, False):
            jobs[loss, wrapper, stock] = WithoutDropout(replace(job, stock=stock, folder=job.folder / str(stock)))
    return run_on_ranks(jobs, tmp_path_factory.mktemp(f"{HOST}-sharing"))


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "wrapper"), ON_TWO_RANKS)
def test_on_two_ranks(on_ranks, loss, wrapper):
    for ours, host in zip(on_ranks[loss, wrapper, False], on_ranks[loss, wrapper, True], strict=True):
        assert ours.real_tokens < 0.75 * host.real_tokens
        assert_same(ours, host, loss)
