"""What the plain Trainer logs is its own, or docs/passes.md lists it."""

import pytest

from harness.metrics import changed_metrics, listed_in_docs


@pytest.mark.parametrize(
    ("counted", "changed"), [("non_padding", {"total_flos"}), ("all", {"total_flos", "num_input_tokens_seen"})]
)
def test_only_what_counts_padding_changes(both, counted, changed):
    stock, ours, _ = both(include_num_input_tokens_seen=counted)
    assert ours.flattened
    assert changed_metrics(ours, stock).keys() == changed <= listed_in_docs()
