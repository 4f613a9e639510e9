"""Attention over a flat row: the loop over samples, and the kernels that take all of them in one call."""

from functools import partial

import numpy as np
import pytest
import torch
from transformers import AttentionInterface

from harness.compare import assert_same_training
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


def attend_between(bounds, query, key, value, window=None, scale=None):
    """Causal attention within each sequence, for [tokens, heads, size], written from the kernels' documentation."""
    position = torch.arange(len(query))
    sequence = torch.bucketize(position, bounds, right=True)
    distance = position[:, None] - position
    visible = (sequence[:, None] == sequence) & (distance >= 0) & (distance <= (window or len(query)))
    heads_first = (states.transpose(0, 1)[None] for states in (query, key, value))
    output = torch.nn.functional.scaled_dot_product_attention(*heads_first, visible, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)


def test_flash_attention_gets_the_varlen_arguments(both):
    """FlashAttention needs a GPU. Its stand-in knows boundaries only from the arguments that it is passed."""

    def flash(module, query, key, value, mask, cu_seq_lens_q=None, max_length_q=None, **options):
        if cu_seq_lens_q is None:  # Right-padded rows.
            return AttentionInterface()["sdpa"](module, query, key, value, None, **options)
        assert cu_seq_lens_q.dtype == torch.int32
        assert max_length_q == cu_seq_lens_q.diff().max()
        return attend_between(cu_seq_lens_q, *(x[0].transpose(0, 1) for x in (query, key, value)))[None], None

    def model():
        built = build_model()
        built.config._attn_implementation = "flash_stand_in"
        return built

    AttentionInterface.register("flash_stand_in", flash)
    stock, ours, _ = both(model)
    assert all("cu_seq_lens_k" in batch and "attention_mask" not in batch for batch in ours.batches)
    assert_same_training(ours, stock)


@pytest.fixture
def kernel(monkeypatch):
    """The kernel needs a GPU. The real operator checks each call on meta tensors, and a stand-in computes it."""
    real, calls = varlen._kernel, []

    def stand_in(query, key, value, cu_q, cu_k, *rest, ignore=None, **options):
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            states = [x.detach().to("meta").requires_grad_() for x in (query, key, value)]
            output = real(*states, cu_q.to("meta"), cu_k.to("meta"), *rest, **options)[0]
            assert output.shape == query.shape
            assert output.grad_fn
        assert cu_q.dtype == torch.int32
        assert rest == (cu_q.diff().max(), cu_k.diff().max(), 0.0, True, False)
        calls.append(torch.is_grad_enabled())
        options.pop(ignore, None)
        return [attend_between(cu_q, query, key, value, options.get("window_size_left"), options.get("scale"))]

    def install(**faults):
        varlen.kernel_is_right.cache_clear()
        monkeypatch.setattr(varlen, "_kernel", partial(stand_in, **faults))
        monkeypatch.setattr("smartpad_plugin.verify.checks.has_varlen_kernel", varlen.kernel_is_right)
        varlen.kernel_is_right(CPU)
        calls.clear()
        return calls

    yield install
    varlen.kernel_is_right.cache_clear()


@pytest.mark.parametrize("window", [None, 9])
def test_a_pass_takes_one_call_of_the_kernel_for_each_layer(both, kernel, window):
    calls = kernel()
    stock, ours, _ = both(partial(build_model, "mistral", sliding_window=window, head_dim=8), bf16=True)
    assert sum(calls) == 2 * (len(ours.batches) + 2)  # The probe has two passes with gradients.
    np.testing.assert_allclose(ours.logged("loss"), stock.logged("loss"), rtol=2e-3)
    np.testing.assert_allclose(ours.logged("grad_norm"), stock.logged("grad_norm"), rtol=2e-2)


@pytest.mark.parametrize("ignore", [None, "window_size_left", "scale"])
def test_a_kernel_that_ignores_an_argument_is_not_used(kernel, ignore):
    kernel(ignore=ignore)
    assert varlen.kernel_is_right(CPU) == (ignore is None)


def test_a_build_without_the_kernel_keeps_the_loop():
    assert not varlen.kernel_is_right(CPU)
