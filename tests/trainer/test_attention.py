"""Attention over a flat row: the loop over samples, and the kernels that take all of them in one call."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from harness.compare import assert_same_training
from harness.flash import FLASH, attend_between, standing_in_for_flash
from harness.models import build_model
from smartpad_plugin import attach
from smartpad_plugin.models import varlen

CPU = torch.device("cpu")


def test_attention_costs_the_sum_of_squares_and_avoids_cudnn(trainer, monkeypatch):
    real, calls = torch.nn.functional.scaled_dot_product_attention, []

    def counting(query, key, value, attn_mask=None, **options):
        if ours.trains:
            calls.append((query.shape[0], query.shape[2], attn_mask))
            assert not torch.backends.cuda.cudnn_sdp_enabled()
        return real(query, key, value, attn_mask=attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", counting)
    ours = trainer()
    attach(ours.trainer)
    ours.trainer.train()
    assert all(rows == 1 and length <= 60 and mask is None for rows, length, mask in calls)
    assert sum(length for _, length, _ in calls) == 2 * sum(ours.lengths)
    assert ours.trainer.model.config._attn_implementation == "sdpa"
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.fixture
def flash():
    """`harness.flash` says what stands in for the GPU."""

    def model(window=None):
        built = build_model("mistral", sliding_window=window)
        built.config._attn_implementation = FLASH
        return built

    with standing_in_for_flash() as seen:
        yield SimpleNamespace(model=model, **vars(seen))


def test_flash_attention_gets_the_varlen_arguments(both, flash):
    stock, ours, _ = both(flash.model)
    assert all("cu_seq_lens_k" in batch and "attention_mask" not in batch for batch in ours.batches)
    assert_same_training(ours, stock)


def test_flash_attention_gets_bounds_of_one_shape_for_a_compiled_model(both, flash):
    with torch._dynamo.config.patch(disable=True):  # The stand-in reads the bounds, which a compiler cannot trace.
        stock, ours, _ = both(flash.model, torch_compile=True, torch_compile_backend="aot_eager")
    assert len({batch["cu_seq_lens_q"].shape for batch in ours.batches}) == 1
    assert len(set(ours.lengths)) <= 4
    assert_same_training(ours, stock)


@pytest.mark.parametrize("window", [None, 9])
def test_flash_attention_gets_a_shared_start_in_one_call(both, prompted, flash, window):
    stock, ours, _ = both(partial(flash.model, window), data=prompted(), gradient_checkpointing=True)
    last = flash.calls[-4 * len(ours.batches) :]  # Two layers, of which each runs again in the backward pass.
    assert [queries for queries, _ in last[::4]] == ours.layer_lengths
    assert sum(queries for queries, _ in last) < 0.85 * sum(keys for _, keys in last)
    assert_same_training(ours, stock)
    assert AttentionInterface()["flash_attention_3"] is ALL_ATTENTION_FUNCTIONS["flash_attention_3"]


def test_a_flash_attention_that_is_causal_from_the_top_left_does_not_share(both, prompted, flash, said):
    flash.faults["from_top"] = True
    stock, ours, line = both(flash.model, data=prompted())
    assert "batching = flatten" in line
    assert any("share_prefixes = false: in the probe, sharing a start changed" in each for each in said)
    assert_same_training(ours, stock)


@pytest.fixture
def kernel(monkeypatch):
    """The kernel needs a GPU. The real operator checks each call on meta tensors, and a stand-in computes it."""
    real, calls = varlen._kernel, []

    def stand_in(query, key, value, cu_q, cu_k, *rest, ignore=None, from_top=False, **options):
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            states = [x.detach().to("meta").requires_grad_() for x in (query, key, value)]
            output = real(*states, cu_q.to("meta"), cu_k.to("meta"), *rest, **options)[0]
            assert output.shape == query.shape
            assert output.grad_fn
        assert cu_q.dtype == torch.int32
        assert rest == (cu_q.diff().max(), cu_k.diff().max(), 0.0, True, False)
        calls.append(torch.is_grad_enabled())
        options.pop(ignore, None)
        window, scale = options.get("window_size_left"), options.get("scale")
        return [attend_between(cu_q, cu_k, query, key, value, window, scale, from_top)]

    def install(**faults):
        varlen.kernel_is_right.cache_clear()
        monkeypatch.setattr(varlen, "_kernel", partial(stand_in, **faults))
        monkeypatch.setattr("smartpad_plugin.verify.checks.has_varlen_kernel", varlen.kernel_is_right)
        for forks in ({}, {"forks": True}):
            varlen.kernel_is_right(CPU, **forks)
        calls.clear()
        return calls

    yield install
    varlen.kernel_is_right.cache_clear()


@pytest.mark.parametrize("start", [0, 80])
@pytest.mark.parametrize("window", [None, 9])
def test_a_pass_takes_one_call_of_the_kernel_for_each_layer(both, prompted, kernel, window, start):
    calls, model = kernel(), partial(build_model, "mistral", sliding_window=window, head_dim=8)
    stock, ours, _ = both(model, data=prompted(start), bf16=True)
    assert (ours.real_tokens < stock.real_tokens) == bool(start)
    assert sum(calls) == 2 * (len(ours.batches) + 2)  # The probe has two passes with gradients.
    np.testing.assert_allclose(ours.logged("loss"), stock.logged("loss"), rtol=2e-3)
    np.testing.assert_allclose(ours.logged("grad_norm"), stock.logged("grad_norm"), rtol=2e-2)


@pytest.mark.parametrize("ignore", [None, "window_size_left", "scale"])
def test_a_kernel_that_ignores_an_argument_is_not_used(kernel, ignore):
    kernel(ignore=ignore)
    assert varlen.kernel_is_right(CPU) == (ignore is None)


def test_a_kernel_that_cannot_fork_flattens_without_sharing(both, prompted, kernel, said):
    calls = kernel(from_top=True)
    stock, ours, _ = both(partial(build_model, head_dim=8), data=prompted(), bf16=True)
    assert any("share_prefixes = false: the variable-length kernel is wrong" in line for line in said)
    assert sum(calls) > 2 * len(ours.batches)
    assert ours.real_tokens == stock.real_tokens


def test_a_build_without_the_kernel_keeps_the_loop():
    assert not varlen.kernel_is_right(CPU)
