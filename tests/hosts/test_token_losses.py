"""Losses that the trainer computes from the logits, as a sum over tokens, in the real host."""

from dataclasses import replace

import pytest

from harness.compare import assert_same_training
from harness.hosts import HOST

LOSSES = {
    "smoothing": {"llamafactory": {"label_smoothing_factor": 0.1}, "axolotl": {}},
    "dft": {"llamafactory": {"use_dft_loss": True}, "axolotl": {"use_dft": True}},
    "eaft": {"llamafactory": {"use_eaft_loss": True}, "axolotl": {"use_eaft": True}},
}
if HOST == "axolotl":  # It has no key for it. tests/trainer has it on this host's transformers.
    del LOSSES["smoothing"]


@pytest.mark.parametrize(("loss", "size"), [(loss, 1 if loss == "dft" else 4) for loss in LOSSES])
def test_passes_merge_and_the_training_is_the_stock_hosts(job, loss, size):
    options = {"micro_batch": size, "accumulation": 8 // size, "evaluate": True, **LOSSES[loss]}
    ours = job(keys={"smartpad": {"tokens_per_pass": 4096}}, **options)
    ours, host = ours.run(), replace(ours, stock=True, keys={}, folder=ours.folder / "stock").run()
    assert len(ours.batches) == 3
    assert sum(ours.output_positions) < 0.8 * host.real_tokens
    assert_same_training(ours, host)
