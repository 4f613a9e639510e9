"""Twenty steps in the real host. An epoch is five full steps and a short one, whose only micro-batch is short too."""

from functools import cache

import pytest

from harness.compare import assert_close_in_bf16, assert_same_training, samples_in
from harness.hosts import HOST
from harness.models import no_dropout
from smartpad_plugin import ConfigError
from smartpad_plugin.planning.rounding import round_up

# A pair's loss is steep in these tiny models, so a smaller rate keeps rounding errors from growing.
RATES = {"sft": 0.05, "dpo": 0.005, "rm": 0.005}
# Axolotl pads reward data to the full length unless told otherwise.
DYNAMIC = {"rm": {"pad_to_sequence_len": False}}


@pytest.fixture(scope="module")
def train(job):
    def run(stage="sft", layout=None, **options):
        keys = {"smartpad": {"batching": layout, "share_prefixes": False}} if layout else {}
        own = DYNAMIC.get(stage, {})
        return job(stage, steps=20, learning_rate=RATES[stage], keys=keys, axolotl=own, **options).run(no_dropout)

    return run


@pytest.fixture(scope="module")
def stock(train):
    return cache(lambda stage="sft", **options: train(stage, stock=True, **options))


@pytest.mark.parametrize("layout", ["flatten", "regroup"])
@pytest.mark.parametrize("stage", ["sft", "dpo", "rm"])
def test_the_training_is_the_stock_hosts(train, stock, stage, layout):
    ours, host = train(stage, layout), stock(stage)
    assert len(host.logged("loss")) == 20
    assert host.logged("epoch")[-1] > 3
    assert len(host.batches) < 40
    assert ours.flattened == (layout == "flatten")
    if layout == "regroup":
        assert samples_in(ours.batches) != samples_in(host.batches)
    assert ours.real_tokens == host.real_tokens
    masks = [batch["attention_mask"] for batch in host.batches]
    host_positions = sum(len(mask) * round_up(int(mask.sum(1).max()), 16) for mask in masks)
    assert ours.padding < (0.06 if layout == "flatten" else 1 - host.real_tokens / host_positions)
    assert_same_training(ours, host)


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_the_control_with_boundaries_lost_fails(train, stock, lose_boundaries, stage):
    lose_boundaries(unnoticed=True)
    ours = train(stage, "flatten")
    with pytest.raises(AssertionError, match="loss"):
        assert_same_training(ours, stock(stage))


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_by_default_with_lora_checkpointing_and_evaluation(train, stock, stage):
    options = {"lora": True, "checkpointing": True, "evaluate": True}
    ours = train(stage, **options)
    assert ours.flattened
    assert ours.logged("eval_loss")
    assert_same_training(ours, stock(stage, **options))


def test_streaming(job):
    options = {"steps": 5, "keys": {"streaming": True}, "llamafactory": {"dataloader_num_workers": 1}}
    ours = job(**options).run()
    assert ours.flattened
    assert_same_training(ours, job(stock=True, **options).run())


def test_a_loss_that_couples_pairs_is_flattened_in_place(job):
    options = {"llamafactory": {"pref_bco_weight": 0.5}, "axolotl": {"dpo_loss_type": ["aot"]}, "learning_rate": 0.005}
    ours = job("dpo", **options).run()
    assert ours.flattened
    assert_same_training(ours, job("dpo", stock=True, **options).run())
    with pytest.raises(ConfigError, match="other pairs"):
        job("dpo", keys={"smartpad": {"batching": "regroup"}}, **options).run()


OWN_CHOICES = {
    "llamafactory": [{"train_sampling_strategy": "group_by_length"}],
    "axolotl": [
        {key: True} for key in ("group_by_length", "curriculum_sampling", "balance_labels", "pad_to_sequence_len")
    ],
}


@pytest.mark.parametrize("keys", OWN_CHOICES[HOST], ids=str)
def test_the_hosts_choice_of_samples_is_kept_and_laid_out(job, keys):
    ours, host = (job(steps=2, micro_batch=2, keys=keys, stock=stock).run() for stock in (False, True))
    assert ours.flattened
    assert_same_training(ours, host)


def test_forcing_padded_rows_on_the_users_packs_stops_before_the_model_loads(job, tmp_path):
    packing = {"llamafactory": {"packing": True}, "axolotl": {"sample_packing": True}}
    with pytest.raises(ConfigError, match="would pad the samples of packs"):
        job(model=tmp_path / "none", keys={"smartpad": {"batching": "regroup"}}, **packing).run()


def test_pairs_in_bf16_under_reentrant_checkpointing(job, monkeypatch):
    """Axolotl has no key for bf16 on a CPU, so the check for a GPU is stood in for."""
    monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
    reentrant = {"gradient_checkpointing_kwargs": {"use_reentrant": True}}
    options = {
        "lora": True,
        "checkpointing": True,
        "learning_rate": 0.005,
        "keys": {"bf16": True},
        "axolotl": reentrant,
    }
    ours, host = (job("dpo", stock=stock, **options).run(no_dropout) for stock in (False, True))
    assert ours.trainer.args.bf16
    assert ours.flattened
    assert ours.real_tokens <= host.real_tokens
    assert_close_in_bf16(ours, host, pairs=True)
