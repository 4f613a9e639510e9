"""Axolotl's real `tiled_mlp`. `harness.fp8` says what stands in for the GPU."""

import pytest
from transformers.models.llama.modeling_llama import LlamaMLP

from harness.compare import assert_same_training
from harness.fp8 import MISALIGNED, cuda_shape_rule, to_float8

FOUR = {"tiled_mlp_num_shards": 4}


@pytest.fixture
def train(job, monkeypatch):
    def run(keys, fp8=False, micro_batch=1, **options):
        made = job(micro_batch=micro_batch, accumulation=4, steps=2, keys={"tiled_mlp": True, **keys}, **options)
        with monkeypatch.context() as patch, cuda_shape_rule() as checked:
            patch.setattr(LlamaMLP, "forward", LlamaMLP.forward)  # The host replaces it for good.
            record = made.run(lambda trainer: to_float8(trainer.model) if fp8 else None)
        assert bool(checked) == fp8
        return record

    return run


@pytest.fixture
def ignore_tiles(monkeypatch, blind):
    """The control. The probe compares no gradients, as under FSDP."""

    def ignore():
        blind()
        monkeypatch.setattr("smartpad_axolotl.facts._with_tiling", lambda facts, _: facts)

    return ignore


@pytest.mark.parametrize("tiles", [3, 4])
def test_fp8_gets_aligned_tiles(train, tiles):
    ours = train({"tiled_mlp_num_shards": tiles}, fp8=True)
    assert {length % (16 * tiles) for length in ours.lengths} == {0}
    assert len(ours.logged("loss")) == 2


def test_the_control_without_the_rule_fails_where_the_host_trains(train, ignore_tiles):
    assert train(FOUR, fp8=True, stock=True).logged("loss")
    ignore_tiles()
    with pytest.raises(RuntimeError, match=MISALIGNED):
        train(FOUR, fp8=True)


def test_without_a_count_short_rows_are_one_tile_and_merge_under_fp8(train):
    ours = train({"smartpad": {"tokens_per_pass": 4096}}, fp8=True)
    assert ours.flattened
    assert len(ours.batches) == 2


def test_one_row_trains_as_in_the_host_and_skips_unlabelled_positions(train):
    ours = train(FOUR)
    assert sum(ours.output_positions) < ours.real_tokens
    assert_same_training(ours, train(FOUR, stock=True))


def test_several_rows_stay_as_the_host_made_them(train, said):
    ours, stock = (train(FOUR, micro_batch=2, stock=stock) for stock in (False, True))
    assert ours.lengths == stock.lengths
    assert_same_training(ours, stock)
    assert any(line.startswith("WARNING") and "wrong gradients" in line for line in said)


def test_the_control_shows_that_a_pass_of_several_rows_gets_a_wrong_gradient(train, ignore_tiles):
    ignore_tiles()
    ours = train({**FOUR, "smartpad": {"batching": "regroup", "tokens_per_pass": 4096}})
    stock = train(FOUR, stock=True)
    assert ours.logged("loss")[0] == pytest.approx(stock.logged("loss")[0], rel=1e-4)
    assert ours.logged("grad_norm")[0] != pytest.approx(stock.logged("grad_norm")[0], rel=1e-2)
