"""Attention over a flat row, through CUDA's kernels."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.compare import assert_close_in_bf16, assert_same_training, sample_losses
from harness.flash import attend_between
from harness.graphs import counting_graphs
from harness.models import build_model
from smartpad_plugin import attach
from smartpad_plugin.models.attention import compiled, varlen
from smartpad_plugin.passes.spans import Spans
from smartpad_plugin.patching import around
from smartpad_plugin.probe import kernel_checks

GPU = torch.device("cuda", 0)
SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
MODELS = pytest.mark.parametrize(
    "model",
    [partial(build_model, **SHAPE), partial(build_model, "mistral", sliding_window=9, **SHAPE)],
    ids=["causal", "a window"],
)


@pytest.fixture
def ampere():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no variable-length kernel")


@MODELS
@pytest.mark.parametrize("layout", ["flatten", "regroup"])
def test_float32_is_exact(both, prompted, model, layout):
    stock, ours, _ = both(model, {"batching": layout}, data=prompted(), max_steps=2, tf32=False)
    assert ours.flattened == (ours.real_tokens < stock.real_tokens) == (layout == "flatten")
    assert ours.padding < stock.padding
    assert_same_training(ours, stock)


@MODELS
@pytest.mark.parametrize("start", [0, 80])
def test_a_pass_takes_one_call_of_the_kernel_for_each_layer(both, prompted, varlen_calls, ampere, model, start):
    stock, ours, _ = both(model, data=prompted(start), max_steps=2, bf16=True)
    assert (
        any(keys > queries for queries, keys in varlen_calls) == (ours.real_tokens < stock.real_tokens) == bool(start)
    )
    assert len(varlen_calls) == 2 * len(ours.batches)
    np.testing.assert_allclose(ours.logged("loss"), stock.logged("loss"), rtol=2e-3)
    np.testing.assert_allclose(ours.logged("grad_norm"), stock.logged("grad_norm"), rtol=2e-2)


def test_eager_attention_in_fp16(both):
    stock, ours, _ = both(partial(build_model, attention="eager", **SHAPE), max_steps=2, fp16=True)
    assert ours.flattened
    assert_close_in_bf16(ours, stock)


def test_without_the_varlen_kernel_sdpa_needs_only_its_efficient_one(trainer):
    """As on a T4. The math kernel would keep every score."""
    ours = trainer(build_model(**SHAPE), max_steps=1, tf32=False)
    attach(ours.trainer)

    def efficiently(original, *args, **kwargs):
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return original(*args, **kwargs)

    around(ours.trainer, "training_step", efficiently)
    ours.trainer.train()
    assert ours.flattened


def test_the_probe_finds_a_leak_in_bf16(both, lose_boundaries):
    lose_boundaries()
    _, _, line = both(partial(build_model, **SHAPE), max_steps=1, bf16=True)
    assert "changed its neighbour's output" in line


def test_smartpads_own_packs_keep_their_samples_apart(trainer):
    losses = []
    for settings in ({"batching": "host"}, {"packing": True}):
        record = trainer(build_model(**SHAPE), tf32=False, learning_rate=0.0, max_steps=-1, num_train_epochs=1)
        attach(record.trainer, max_length=128, **settings)
        losses.append(sample_losses(record.trainer))
        record.trainer.train()
    assert record.flattened
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)


@pytest.fixture
def faulty(monkeypatch, ampere):
    """Puts a faulty kernel in place of torch's. It gets that one, and its arguments."""
    kernel_checks.kernel_is_right.cache_clear()
    yield lambda kernel: monkeypatch.setattr(varlen, "varlen_kernel", partial(kernel, varlen.varlen_kernel))
    kernel_checks.kernel_is_right.cache_clear()


@pytest.mark.parametrize("ignored", [None, "window_size_left", "scale"])
def test_a_kernel_that_ignores_an_argument_is_not_used(faulty, ignored):
    faulty(lambda real, *args, **options: real(*args, **{name: options[name] for name in options.keys() - {ignored}}))
    assert kernel_checks.has_varlen_kernel(GPU) == (ignored is None)


def test_a_kernel_that_cannot_fork_flattens_without_sharing(both, prompted, varlen_calls, faulty, said):
    def from_the_top_left(real, query, key, value, cu_q, cu_k, *rest, scale, **options):
        if len(query) == len(key):
            return real(query, key, value, cu_q, cu_k, *rest, scale=scale, **options)
        given = (each.cpu() for each in (cu_q, cu_k, query, key, value))
        return [attend_between(*given, options.get("window_size_left"), scale, from_top=True).to(GPU)]

    faulty(from_the_top_left)
    stock, ours, _ = both(partial(build_model, **SHAPE), data=prompted(), max_steps=1, bf16=True)
    assert any("share_prefixes = false: the variable-length kernel is wrong" in line for line in said)
    assert len(varlen_calls) == 2 * len(ours.batches)
    assert ours.real_tokens == stock.real_tokens


def test_the_kernels_call_is_traced_whole_with_bounds_of_one_shape(ampere):
    config = build_model(**SHAPE).config
    attend = torch.compile(compiled._attend_by_kernel, fullgraph=True, backend="aot_eager")
    states = [torch.randn(1, heads, 64, 8, dtype=torch.bfloat16, device=GPU) for heads in (12, 4, 4)]
    with counting_graphs(static=True) as counted:
        for lengths in ([30, 20], [5, 6, 7, 8, 9]):
            inputs, spans = {}, Spans(lengths, 64 - sum(lengths), GPU)
            with compiled.attending_within_bounds(inputs, spans, config, varlen=True, most_samples=6):
                found = attend(None, *states, compiled._window(16), **inputs)[0]
            torch.testing.assert_close(found, varlen.attend_varlen(*states, spans, 16, None))
    assert counted == {"graphs": 1, "breaks": 0}
