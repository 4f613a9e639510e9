"""What the real host logs is its own, or docs/passes.md lists it."""

import pytest

from harness.metrics import changed_metrics, listed_in_docs
from harness.models import no_dropout


@pytest.mark.parametrize("stage", ["sft", "dpo", "rm"])
def test_each_logged_metric_is_the_hosts_or_is_listed_in_the_docs(job, stage):
    options = {"micro_batch": 2, "accumulation": 3, "steps": 2, "learning_rate": 0.005, "evaluate": True}
    options |= {"keys": {"smartpad": {"tokens_per_pass": 4096}}, "axolotl": {"pad_to_sequence_len": False}}
    options |= {"arguments": {"include_num_input_tokens_seen": "non_padding"}}
    ours, stock = (job(stage, stock=stock, **options).run(no_dropout) for stock in (False, True))
    assert len(ours.batches) < len(stock.batches)
    assert changed_metrics(ours, stock).keys() <= listed_in_docs() - {"num_tokens", "num_input_tokens_seen"}
