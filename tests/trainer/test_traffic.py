"""Counts of operators and bytes, which stand for time on a card. `make bench-operators` has the whole table."""

import pytest
import torch

from benchmarks.operators import Case, short_lengths
from benchmarks.traffic import Traffic


def test_the_count_is_of_what_an_operator_touches():
    weight, states, ids = torch.empty(5000, 100), torch.empty(10, 100, dtype=torch.bfloat16), torch.arange(10)
    with Traffic() as product:
        assert (states.float() @ weight.T).shape == (10, 5000)
    with Traffic() as lookup:
        torch.nn.functional.embedding(ids, weight)
    assert (product.operators, product.bytes) == (2, 1000 * (2 + 4) + 4 * (1000 + 500_000 + 50_000))
    assert (lookup.operators, lookup.bytes) == (1, 80 + 2 * 4000)


@pytest.mark.parametrize(
    "case",
    [
        Case("eager", False, torch.bfloat16, short_lengths(), 32, 1),
        Case("sdpa", False, torch.bfloat16, [250] * 32, 4, 1),
        Case("sdpa", False, torch.float16, [250] * 32, 32, 1),
    ],
    ids=["eager attention on 32 samples", "a float32 output layer under bf16", "under fp16"],
)
def test_a_step_of_llama_1b_is_near_the_stock_one(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    operators, moved = case.ratios()
    assert operators <= 1.5
    assert moved <= 1.1
