"""smartpad's packing and length grouping in the real host."""

import math
from collections import Counter

import pytest

from harness.compare import sample_losses, samples_in
from harness.hosts import HOST, ONE_EPOCH

OWN_PACKING = "neat_packing" if HOST == "llamafactory" else "sample_packing"


@pytest.fixture(scope="module")
def epoch(job):
    def train(smartpad, stage="sft", prepare=None, keys=None, **options):
        options = {"micro_batch": 2, "accumulation": 1, **ONE_EPOCH, **options}
        return job(stage, keys={"smartpad": smartpad, **(keys or {})}, **options).run(prepare)

    return train


def test_packed_and_unpacked_loss_agree_for_each_sample(epoch):
    found = []
    plain, packed = (
        epoch(smartpad, prepare=lambda trainer: found.append(sample_losses(trainer)), learning_rate=1e-30)
        for smartpad in ({"batching": "host"}, {"packing": True})
    )
    assert len(packed.batches) < len(plain.batches) / 2
    assert len(found[0]) > 40
    assert found[1] == pytest.approx(found[0], abs=1e-5)


def test_it_takes_the_place_of_the_hosts_packer_and_the_schedule_follows(epoch):
    plain = epoch({"batching": "host"}, evaluate=True)
    keys = {OWN_PACKING: True, "warmup_ratio": 0.5, "warmup_steps": None if HOST == "axolotl" else 0}
    ours = epoch({"packing": True}, keys=keys, evaluate=True, steps=2)
    assert Counter(samples_in(ours.batches)) == Counter(samples_in(plain.batches))
    assert set(samples_in(ours.eval_batches)) >= set(samples_in(plain.eval_batches))
    steps = ours.trainer.state.max_steps
    assert steps == len(ours.batches) == ours.trainer.state.global_step < len(plain.batches) / 2
    assert ours.trainer.args.get_warmup_steps(steps) in (steps // 2, math.ceil(steps / 2), 2)


def test_splitting_gets_the_samples_before_the_host_cuts_them(epoch):
    whole = epoch({"batching": "host"}).real_tokens
    limit = {"max_length": 200 if HOST == "axolotl" else 64}
    seen = {
        s: epoch({"packing": True, "packing_strategy": s, "share_prefixes": False}, **limit)
        for s in ("bfd", "bfd_split", "wrapped")
    }
    assert seen["bfd"].real_tokens < whole == seen["bfd_split"].real_tokens == seen["wrapped"].real_tokens
    assert all(max(record.lengths) <= 2 * limit["max_length"] for record in seen.values())


@pytest.mark.parametrize("stage", ["sft", "pt" if HOST == "llamafactory" else "stream"])
def test_a_stream_is_packed_and_its_samples_end_with_eos(job, stage):
    options = {
        "keys": {"streaming": True, "smartpad": {"packing": True}},
        "llamafactory": {"dataloader_num_workers": 1},
    }
    seen = samples_in(job(stage, micro_batch=1, accumulation=1, steps=2, **options).run().batches)
    assert len(set(seen)) >= 4
    assert all(2 in sample[-2:] for sample in seen)


@pytest.mark.parametrize("stage", ["dpo", "rm"])
def test_pairs_are_grouped_by_length(epoch, stage):
    own = {**ONE_EPOCH["axolotl"], "pad_to_sequence_len": False}
    grouped, drawn = (
        epoch({"batching": name}, stage, axolotl=own, learning_rate=1e-3) for name in ("group_by_length", "host")
    )
    assert grouped.real_tokens == drawn.real_tokens
    assert grouped.padding < drawn.padding
