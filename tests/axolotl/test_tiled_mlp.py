"""Axolotl's real `tiled_mlp`. `harness.fp8` says what stands in for the GPU."""

import pytest
import torch
from axolotl.monkeypatch.tiled_mlp.patch import patch_tiled_mlp
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

from harness.compare import assert_same_training
from harness.fp8 import MISALIGNED, cuda_shape_rule, to_float8
from harness.models import build_model
from smartpad_axolotl.patches import give_tiled_mlps_one_row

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
        monkeypatch.setattr("smartpad_axolotl.keys._with_tiling", lambda facts, _: facts)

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


def test_one_row_trains_as_in_the_host_and_merges(train):
    ours = train({**FOUR, "smartpad": {"tokens_per_pass": 4096}})
    assert len(ours.batches) == 2
    assert sum(ours.output_positions) < ours.real_tokens
    assert_same_training(ours, train(FOUR, stock=True))


@pytest.mark.parametrize(
    ("stage", "batching"), [("sft", "auto"), ("sft", "regroup"), ("sft", "host"), ("dpo", "auto"), ("kto", "auto")]
)
def test_several_rows_get_the_gradient_of_the_untiled_model(train, job, said, stage, batching):
    untiled = job(stage, micro_batch=2, accumulation=4, steps=2, stock=True).run()
    ours = train({**FOUR, "smartpad": {"batching": batching}}, micro_batch=2, stage=stage)
    assert ours.flattened == (batching == "auto")
    assert any("smartpad has fixed that" in line for line in said)
    assert_same_training(ours, untiled)


def test_the_control_is_the_stock_host(train, job):
    untiled = job(micro_batch=2, accumulation=4, steps=2, stock=True).run()
    stock = train(FOUR, micro_batch=2, stock=True)
    assert stock.logged("loss")[0] == pytest.approx(untiled.logged("loss")[0], rel=1e-4)
    assert stock.logged("grad_norm")[0] != pytest.approx(untiled.logged("grad_norm")[0], rel=1e-2)


def test_a_block_of_experts_is_fixed_too(monkeypatch):
    """The host tiles it only beside kernels that need a GPU, so its patch is applied by hand."""

    def gradient(fix):
        model = build_model("mixtral", num_local_experts=4)
        assert not fix or give_tiled_mlps_one_row(model) == 2
        ids = torch.arange(3, 51).view(3, 16)
        model(ids, labels=ids).loss.backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    untiled = gradient(fix=False)
    monkeypatch.setattr(MixtralSparseMoeBlock, "forward", MixtralSparseMoeBlock.forward)
    patch_tiled_mlp("mixtral", cfg_num_shards=4, use_scattermoe=True)
    torch.testing.assert_close(gradient(fix=True), untiled)
    with pytest.raises(RuntimeError, match="view size"):
        gradient(fix=False)
