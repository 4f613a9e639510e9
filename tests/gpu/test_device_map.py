"""A model that is spread over devices, behind accelerate's real hooks. The CPU stands in for the first GPU."""

import numpy as np
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from transformers import AttentionInterface

from harness.models import build_model
from smartpad_plugin import ModelSupport
from smartpad_plugin.models.attention import interface as attention
from smartpad_plugin.models.runner import ModelSetup, run_pass
from smartpad_plugin.passes.build import build_pass
from smartpad_plugin.passes.spans import Spans
from smartpad_plugin.planning.rounding import Rounding
from smartpad_plugin.probe.made_up import made_up
from smartpad_plugin.samples.trie import Trie
from smartpad_plugin.step.layout import StepLayout

CPU = torch.device("cpu")
LENGTHS = [[20], [5], [14], [16]]
EVERY_ROW = pytest.mark.parametrize("kind", ["flat", "pairs", "shared"])


def logits(model, kind="flat", kernel=False):
    samples = made_up(np.reshape(LENGTHS, (-1, 2 if kind == "pairs" else 1)), 384, CPU)
    trie = Trie(np.arange(4), np.array([0, 0, 0, 12])) if kind == "shared" else None
    each = build_pass(samples, StepLayout(Rounding(8), True, trie=trie).one_pass(samples.lengths, 96), 0)
    setup = ModelSetup({model: ModelSupport()}, varlen=kernel)
    output = run_pass(each, setup, lambda inputs: model(**inputs | {"labels": None}, use_cache=False))
    return output.logits.cpu().float()[each.inputs["attention_mask"] == 1]


def spread(model, first_layer=1):
    """That layer and all after it move to the GPU."""
    for module in (*model.model.layers[first_layer:], model.model.norm, model.lm_head):
        add_hook_to_module(module.cuda(), AlignDevicesHook("cuda"))
    return model


@EVERY_ROW
def test_the_variable_length_kernel_gets_boundaries_on_its_own_device(varlen_calls, kind):
    model = build_model(head_dim=8).bfloat16()
    expected, found = logits(model, kind), logits(spread(model, 0), kind, kernel=True)
    assert len(varlen_calls) == 2
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_the_control_with_boundaries_on_the_first_device_fails(monkeypatch):
    placed = Spans.cu_seq_lens
    monkeypatch.setattr(Spans, "cu_seq_lens", lambda spans, _: placed(spans, spans.device))
    with pytest.raises(RuntimeError, match=r"cpu|CUDA"):
        logits(spread(build_model(head_dim=8).bfloat16(), 0), kernel=True)


@EVERY_ROW
@pytest.mark.parametrize("function", ["sdpa", "eager"])
def test_each_samples_mask_is_on_its_layers_device(monkeypatch, function, kind):
    model = build_model("mistral", attention=function, sliding_window=9)
    expected = logits(model, kind)
    torch.testing.assert_close(logits(spread(model), kind), expected, atol=1e-4, rtol=1e-4)
    made = attention.Buckets._mask
    monkeypatch.setattr(attention.Buckets, "_mask", lambda *args: made(*args[:-1], CPU))
    with pytest.raises(RuntimeError, match="device"):
        logits(model, kind)


@EVERY_ROW
def test_flash_attention_gets_boundaries_and_positions_on_its_own_device(kind):
    """accelerate moves them, so they have to stay plain tensors among a layer's arguments."""
    seen = []

    def flash(module, query, key, value, mask, cu_seq_lens_q, cu_seq_lens_k, position_ids, **options):
        seen.append({tensor.device.type for tensor in (query, cu_seq_lens_q, cu_seq_lens_k, position_ids)})
        return query.transpose(1, 2), None

    AttentionInterface.register("flash_on_two_devices", flash)
    model = build_model()
    model.config._attn_implementation = "flash_on_two_devices"
    logits(spread(model), kind)
    assert seen == [{"cpu"}, {"cuda"}]
