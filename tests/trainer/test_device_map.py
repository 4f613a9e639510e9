"""A model that is spread over devices. The meta device stands in for a second GPU, behind accelerate's real hooks.

It computes nothing and most of its operators take tensors from anywhere, so the tests look at what attention is given.
"""

import numpy as np
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from transformers import AttentionInterface

from harness.models import build_model
from smartpad_plugin.models import attention, varlen
from smartpad_plugin.models.flatten import Flattener
from smartpad_plugin.planning.rounding import Rounding
from smartpad_plugin.step.layout import StepLayout
from smartpad_plugin.step.made_up import made_up
from smartpad_plugin.step.passes import build_pass
from smartpad_plugin.step.spans import Spans
from smartpad_plugin.step.trie import Trie

CPU = torch.device("cpu")
LENGTHS = [[20], [5], [14], [16]]
EVERY_ROW = pytest.mark.parametrize("kind", ["flat", "pairs", "shared"])


def run_spread(model, kind="flat", kernel=False):
    """The second layer and all after it are on the second device."""
    for module in (model.model.layers[1], model.model.norm, model.lm_head):
        add_hook_to_module(module.to("meta"), AlignDevicesHook("meta"))
    samples = made_up(np.reshape(LENGTHS, (-1, 2 if kind == "pairs" else 1)), 384, CPU)
    trie = Trie(np.arange(4), np.array([0, 0, 0, 12])) if kind == "shared" else None
    each = build_pass(samples, StepLayout(Rounding(8), True, trie=trie).one_pass(samples.lengths, 96), 0)
    inputs = {name: value for name, value in each.inputs.items() if name != "labels"}
    with Flattener([model], kernel).flattened(inputs, each.spans, each.inner):
        assert model(**inputs, use_cache=False).logits.is_meta


def devices(*tensors):
    return {tensor.device.type for tensor in tensors}


@pytest.fixture
def given_to_kernel(monkeypatch):
    seen = []

    def kernel(query, key, value, cu_q, cu_k, *rest, **options):
        seen.append(devices(query, key, cu_q, cu_k))
        return [query]

    monkeypatch.setattr(varlen, "_kernel", kernel)
    monkeypatch.setattr(varlen, "compute_dtype", lambda _: torch.bfloat16)  # The meta device has no autocast.
    return seen


@EVERY_ROW
def test_the_variable_length_kernel_gets_boundaries_on_its_own_device(given_to_kernel, kind):
    run_spread(build_model(head_dim=8).bfloat16(), kind, kernel=True)
    assert given_to_kernel == [{"cpu"}, {"meta"}]


def test_the_control_with_boundaries_on_the_first_device_mixes_devices(given_to_kernel, monkeypatch):
    placed = Spans.cu_seq_lens
    monkeypatch.setattr(Spans, "cu_seq_lens", lambda spans, _: placed(spans, spans.device))
    run_spread(build_model(head_dim=8).bfloat16(), kernel=True)
    assert given_to_kernel == [{"cpu"}, {"cpu", "meta"}]


@pytest.mark.parametrize("control", [False, True])
@pytest.mark.parametrize("kind", ["sdpa", "eager"])
def test_each_samples_mask_is_on_its_layers_device(monkeypatch, kind, control):
    seen = []

    def attend(module, query, key, value, mask, **options):
        if mask is not None:
            seen.append(devices(query, mask))
        return query.transpose(1, 2), None

    monkeypatch.setattr(attention, "_eager_function", lambda _: attend)
    monkeypatch.setattr(attention, "ALL_ATTENTION_FUNCTIONS", {"sdpa": attend})
    monkeypatch.setattr(attention, "compute_dtype", lambda states: states.dtype)  # Autocast knows no meta device.
    if control:
        made = attention.Buckets._mask
        monkeypatch.setattr(attention.Buckets, "_mask", lambda *args: made(*args[:-1], CPU))
    run_spread(build_model("mistral", attention=kind, sliding_window=9))
    assert (seen[0], seen[-1]) == ({"cpu"}, {"cpu", "meta"} if control else {"meta"})


@EVERY_ROW
def test_flash_attention_gets_boundaries_and_positions_on_its_own_device(kind):
    """accelerate moves them, so they have to stay plain tensors among a layer's arguments."""
    seen = []

    def flash(module, query, key, value, mask, cu_seq_lens_q, cu_seq_lens_k, position_ids, **options):
        seen.append(devices(query, cu_seq_lens_q, cu_seq_lens_k, position_ids))
        return query.transpose(1, 2), None

    AttentionInterface.register("flash_on_two_devices", flash)
    model = build_model()
    model.config._attn_implementation = "flash_on_two_devices"
    run_spread(model, kind)
    assert seen == [{"cpu"}, {"meta"}]
