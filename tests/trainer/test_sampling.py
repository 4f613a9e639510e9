"""Beside the Trainer's own samplers, smartpad gives the same training."""

import pytest
from transformers import trainer_pt_utils

from harness.compare import assert_same_training, samples_in

# 27 samples make two full steps and a short one in each epoch.
REBALANCED = {"train_sampling_strategy": "batch_rebalance", "max_steps": -1, "num_train_epochs": 2}


def rows(record):
    return [len(batch["input_ids"]) for batch in record.batches]


@pytest.mark.skipif(
    not hasattr(trainer_pt_utils, "BatchRebalanceSampler"), reason="this transformers has no such sampler"
)
def test_rebalanced_micro_batches_can_be_kept_and_aligned(both):
    stock, ours, _ = both(settings={"pad_to_multiple_of": 16, "batching": "host"}, **REBALANCED)
    assert max(rows(stock)) > 4, "the sampler did not rebalance"
    assert rows(ours) == rows(stock)
    assert samples_in(ours.batches) == samples_in(stock.batches)
    assert any(length % 16 for length in stock.lengths)
    assert not any(length % 16 for length in ours.lengths)
    assert_same_training(ours, stock)


@pytest.mark.parametrize("layout", ["auto", "regroup"])
@pytest.mark.skipif(
    not hasattr(trainer_pt_utils, "BatchRebalanceSampler"), reason="this transformers has no such sampler"
)
def test_a_layout_takes_micro_batches_of_unequal_size(both, layout):
    stock, ours, line = both(settings={"batching": layout, "tokens_per_pass": 128}, **REBALANCED)
    assert f"batching = {layout.replace('auto', 'flatten')}" in line
    assert rows(ours) != rows(stock)
    assert ours.flattened == (layout == "auto")
    assert sorted(samples_in(ours.batches)) == sorted(samples_in(stock.batches))
    assert_same_training(ours, stock)
