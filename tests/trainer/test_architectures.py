"""Each kind of model is exact or declined with a reason. None is silently wrong."""

import re
from functools import partial

import pytest

from harness.compare import assert_same_training, samples_in
from harness.models import build_model
from smartpad_plugin import ConfigError, attach

HEAD = {"head_dim": 8}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}, "max_position_embeddings": 32}

MODELS = {
    "llama": ("llama", {}, "flatten"),
    "llama, eager": ("llama", {"attention": "eager"}, "flatten"),
    "qwen2": ("qwen2", {}, "flatten"),
    "qwen2, some layers sliding": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 25, "max_window_layers": 1},
        "flatten",
    ),
    "qwen3": ("qwen3", HEAD, "flatten"),
    "mistral, sliding": ("mistral", {"sliding_window": 9}, "flatten"),
    "mistral, a window that only long samples meet": ("mistral", {"sliding_window": 30}, "flatten"),
    "gemma": ("gemma", HEAD, "flatten"),
    "gemma2, soft-capped": (
        "gemma2",
        {**HEAD, "attention": "eager", "sliding_window": 9, "attn_logit_softcapping": 0.05},
        "flatten",
    ),
    "gemma3": ("gemma3_text", {**HEAD, "sliding_window": 9}, "flatten"),
    "gpt2": ("gpt2", NO_DROPOUT, "flatten"),
    "mixtral": ("mixtral", EXPERTS, "flatten"),
    "mixtral, router loss": ("mixtral", {**EXPERTS, "output_router_logits": True}, "within each call.*balance loss"),
    "linear attention": (
        "qwen3_5_text",
        {**HEAD, **LINEAR, "layer_types": ["linear_attention", "full_attention"]},
        "flatten",
    ),
    "convolutions": ("lfm2", {"layer_types": ["conv", "full_attention"]}, "flatten"),
    "mamba hybrid": (
        "jamba",
        {
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "num_experts": 1,
            "mamba_d_state": 4,
            "use_mamba_kernels": False,
        },
        "flatten",
    ),
    "linear attention that no family restarts": (
        "minimax",
        {**HEAD, **EXPERTS, "layer_types": ["linear_attention", "full_attention"]},
        "regroup.*linear_attention layers do not restart",
    ),
    "no attention interface": ("bloom", {}, "regroup.*attention interface"),
}


@pytest.mark.parametrize("name", MODELS)
def test_exact_or_declined(both, name, reference_kernels):
    model_type, shape, expected = MODELS[name]
    stock, ours, line = both(partial(build_model, model_type, **shape))
    assert re.search(f"batching = {expected}", line)
    assert ours.flattened == expected.startswith(("flatten", "within"))
    if expected.startswith(("host", "within")):
        assert ours.lengths == stock.lengths
    else:
        assert samples_in(ours.batches) != samples_in(stock.batches)
        assert ours.padding < stock.padding
    assert_same_training(ours, stock)


@pytest.mark.parametrize(
    ("name", "layout", "reason"),
    [
        ("linear attention that no family restarts", "flatten", "do not restart"),
        ("mixtral, router loss", "regroup", "balance loss"),
    ],
)
def test_forcing_a_layout_that_is_not_exact_stops(trainer, name, layout, reason):
    with pytest.raises(ConfigError, match=reason):
        attach(trainer(build_model(MODELS[name][0], **MODELS[name][1])).trainer, batching=layout)


@pytest.mark.parametrize(
    ("model", "layout", "rule"),
    [
        (partial(build_model, **DYNAMIC), "regroup", "dynamic RoPE"),
        (
            partial(build_model, "mixtral", **EXPERTS, output_router_logits=True, router_aux_loss_coef=1.0),
            "regroup",
            "balance",
        ),
    ],
)
def test_what_a_rule_declines_would_have_been_wrong(both, monkeypatch, blind, model, layout, rule):
    stock, ours, line = both(model)
    assert re.search("batching = (host|within each call)", line)
    assert rule in line
    assert ours.lengths == stock.lengths
    assert_same_training(ours, stock)

    monkeypatch.setattr("smartpad_plugin.planning.step_rules._for_model", lambda *_: iter(()))
    monkeypatch.setattr("smartpad_plugin.probe.model_checks.ModelChecks._reduction", lambda *_: "sum")
    monkeypatch.setattr("smartpad_plugin.probe.model_checks.ModelChecks._differ", lambda *_: False)
    blind("check_causal")
    stock, ours, _ = both(model, {"pad_to_multiple_of": 1, "batching": layout, "skip_unlabelled": False})
    with pytest.raises(AssertionError):
        assert_same_training(ours, stock)
