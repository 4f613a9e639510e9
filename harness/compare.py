"""The test of exactness: the same loss and gradient norm at every step, and the same final weights."""

import numpy as np

from .watch import Record

TOLERANCE = 1e-4


def assert_same_training(ours: Record, stock: Record) -> None:
    assert stock.logged("loss"), "the stock run logged no loss"
    for key in ("loss", "grad_norm", "eval_loss"):
        np.testing.assert_allclose(ours.logged(key), stock.logged(key), rtol=TOLERANCE, err_msg=key)
    weights = stock.weights.float().cpu()
    np.testing.assert_allclose(ours.weights.float().cpu(), weights, rtol=TOLERANCE, atol=TOLERANCE * weights.std())
