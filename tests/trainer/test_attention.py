"""Attention over a flat row: in buckets, and by the kernels that take all samples in one call."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from harness.compare import assert_same_training
from harness.flash import FLASH, attend_between, standing_in_for_flash
from harness.models import build_model
from harness.watch import in_probe
from smartpad_plugin import attach
from smartpad_plugin.models.attention.bucketed import Buckets, takes_grouped_keys
from smartpad_plugin.passes.spans import Spans
from smartpad_plugin.probe import kernel_checks
from smartpad_plugin.samples.trie import build_trie

CPU = torch.device("cpu")


@pytest.fixture
def sdpa_calls(monkeypatch):
    """The query, key and mask of each call outside the probe."""
    real, calls = torch.nn.functional.scaled_dot_product_attention, []

    def noting(query, key, value, attn_mask=None, *args, **options):
        if not in_probe():
            calls.append(SimpleNamespace(query=query.shape, key=key.shape, mask=attn_mask))
            assert not torch.backends.cuda.cudnn_sdp_enabled()
        return real(query, key, value, attn_mask, *args, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    return calls


@pytest.mark.parametrize("compiled", [False, True])
def test_sdpa_gets_a_few_batches_that_its_efficient_kernel_takes(trainer, samples, sdpa_calls, monkeypatch, compiled):
    """On a GPU, that kernel refuses grouped keys, and the one that is left keeps every score."""
    assert not takes_grouped_keys(torch.device("cuda"))
    for module in ("interface", "compiled"):
        monkeypatch.setattr(f"smartpad_plugin.models.attention.{module}.takes_grouped_keys", lambda _: False)
    step = {"per_device_train_batch_size": 32, "gradient_accumulation_steps": 1, "max_steps": 1}
    data, options = samples(32, 20, 200), {"torch_compile": True, "torch_compile_backend": "eager"} if compiled else {}
    ours = trainer(build_model(num_hidden_layers=1), data, **step, **options)
    attach(ours.trainer)
    with torch._dynamo.config.patch(disable=True):
        ours.trainer.train()
    calls = sdpa_calls[: len(sdpa_calls) // (1 + compiled)]
    assert 1 < len(calls) <= 7
    assert all(call.query == call.key and call.mask is None for call in calls)
    assert (
        sum(call.key[0] * call.key[2] ** 2 for call in calls) < 0.7 * 32 * max(len(row["labels"]) for row in data) ** 2
    )
    assert ours.trainer.model.config._attn_implementation == "sdpa"
    assert torch.backends.cuda.cudnn_sdp_enabled()
    monkeypatch.undo()
    stock = trainer(build_model(num_hidden_layers=1), data, **step)
    stock.trainer.train()
    assert_same_training(ours, stock)


def test_all_layers_and_their_recomputation_get_the_same_masks(trainer, sdpa_calls):
    ours = trainer(build_model("mistral", sliding_window=2), max_steps=1, gradient_checkpointing=True)
    attach(ours.trainer)
    ours.trainer.train()
    assert len({id(call.mask) for call in sdpa_calls}) == len(sdpa_calls) / 4 > 0


def test_long_samples_are_not_padded_to_each_other():
    calls, lengths = [], [9000, 8000, 7000, 6000, 5000, 16, 8]
    states = [torch.zeros(1, 1, sum(lengths), 1)] * 3
    buckets = Buckets(Spans(lengths, 0, CPU), eager=False, width=1, window=None)
    buckets.attend(lambda query, *_: (calls.append(query.shape), query.transpose(1, 2))[1], *states, torch.float32)
    assert [(shape[0], shape[2]) for shape in calls] == [*((1, length) for length in lengths[:5]), (2, 16)]


@given(
    rows=st.lists(
        st.tuples(st.integers(0, 40), st.lists(st.integers(1, 2), min_size=1, max_size=30)), min_size=1, max_size=7
    ),
    padding=st.integers(0, 50),
    window=st.none() | st.integers(2, 40),
    flags=st.tuples(st.booleans(), st.booleans()),
    width=st.sampled_from([2, 64]),
)
def test_buckets_give_each_sample_its_own_attention_and_gradient(rows, padding, window, flags, width):
    (eager, shares), rows = flags, [np.array([0] * start + rest) for start, rest in rows]
    spans = Spans(list(map(len, rows)), padding, CPU, build_trie(rows) if shares else None)
    generator = torch.Generator().manual_seed(0)
    states = [
        torch.randn(1, heads, spans.total, 4, generator=generator).double().requires_grad_() for heads in (4, 2, 2)
    ]

    def in_rows(query, key, value, mask):
        assert mask is not None or not eager
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, enable_gqa=True
        ).transpose(1, 2)

    def alone(places):
        own, bounds = (each[0].transpose(0, 1)[places] for each in states), torch.tensor([0, len(places)])
        return attend_between(bounds, bounds, *own, window=window and window - 1)

    found = Buckets(spans, eager, width, window).attend(in_rows, *states, torch.float64)[
        0, np.concatenate(spans.places)
    ]
    expected = torch.cat([alone(places) for places in spans.places])
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(each.square().sum(), states, materialize_grads=True) for each in (found, expected)]
    torch.testing.assert_close(*gradients)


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


def test_a_build_without_the_kernel_keeps_the_buckets():
    assert not kernel_checks.kernel_is_right(CPU)
