"""Compares what training runs did."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from smartpad_plugin import read_only

from .watch import Record, in_probe

TOLERANCE = 1e-4


def assert_same_training(ours: Record, stock: Record, resumed: bool = False, floor: float = 0) -> None:
    """The same loss and gradient norm at every step, and the same final weights. GRPO's loss of 0 needs a `floor`."""
    assert stock.logged("loss"), "the stock run logged no loss"
    for key in ("loss", "grad_norm", "eval_loss"):
        last = -1 if resumed and key == "eval_loss" else 0  # Axolotl evaluates once more when it resumes.
        np.testing.assert_allclose(
            ours.logged(key)[last:], stock.logged(key)[last:], rtol=TOLERANCE, atol=floor, err_msg=key
        )
    weights = stock.weights.float().cpu()
    np.testing.assert_allclose(ours.weights.float().cpu(), weights, rtol=TOLERANCE, atol=TOLERANCE * weights.std())


def assert_close_in_bf16(ours: Record, stock: Record, pairs: bool = False) -> None:
    """A pair's loss is made of differences between long sums, and so shows more of their rounding."""
    np.testing.assert_allclose(ours.logged("loss"), stock.logged("loss"), rtol=5e-2 if pairs else 5e-3)
    np.testing.assert_allclose(ours.logged("grad_norm"), stock.logged("grad_norm"), rtol=1e-1 if pairs else 3e-2)


def assert_same_rewards(ours: Record, stock: Record) -> None:
    for key in ("rewards/chosen", "rewards/rejected", "rewards/margins", "logps/chosen", "logps/rejected"):
        assert len(ours.logged(key)) >= len(stock.logged("loss")) > 0, key
        np.testing.assert_allclose(ours.logged(key), stock.logged(key), rtol=TOLERANCE, atol=TOLERANCE, err_msg=key)


def samples_in(batches: list[dict[str, Any]]) -> list[tuple[int, ...]]:
    """The ids of each sample, in padded, flattened or packed rows."""
    return [tuple(batch["input_ids"][row, span].tolist()) for batch in batches for row, span in _spans(batch)]


def sample_losses(trainer: Any) -> dict[tuple[int, ...], float]:
    """Returns a dict that training then fills with each sample's loss, by its ids."""
    losses = {}

    def note(module: Any, args: Any, batch: dict[str, Any], output: Any) -> None:
        for row, span in _spans(batch) if torch.is_grad_enabled() and not in_probe() else ():
            loss = torch.nn.functional.cross_entropy(output.logits[row, span[:-1]], batch["labels"][row, span[1:]])
            losses[tuple(batch["input_ids"][row, span].tolist())] = loss.item()

    trainer.model.register_forward_hook(read_only(note), with_kwargs=True)
    return losses


def counted(ranks: list[Record]) -> dict[str, int]:
    """The report's counts for a next-token loss, from the tensors that the model got."""
    masks = [batch["attention_mask"] for record in ranks for batch in record.layer_batches]
    labels = [batch["labels"][:, 1:] for record in ranks for batch in record.batches]
    real = sum(int((batch["attention_mask"] != 0).sum()) for record in ranks for batch in record.batches)
    return {
        "real_tokens": real,
        "shared_tokens": real - sum(int((mask != 0).sum()) for mask in masks),
        "supervised_tokens": sum(int((each != -100).sum()) for each in labels),
        "padding_tokens": sum(int((mask == 0).sum()) for mask in masks),
    }


def _spans(batch: dict[str, Any]) -> Iterator[tuple[int, torch.Tensor]]:
    for row, mask in enumerate(batch["attention_mask"]):
        real = mask.nonzero()[:, 0]
        positions = batch.get("position_ids")
        restarts = [] if positions is None else (positions[row, real] == 0).nonzero()[1:, 0].tolist()
        yield from ((row, span) for span in real.tensor_split(restarts))
