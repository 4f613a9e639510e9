"""Recurrent and convolutional layers in a flat row."""

from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from importlib import import_module

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from harness.compare import assert_same_training
from harness.fp8 import cuda_shape_rule, to_float8
from harness.models import build_model, changing
from harness.shrink import tiny_model
from harness.small_gpu import on_a_small_gpu
from harness.watch import in_probe
from smartpad_plugin import RunFacts, Settings, attach, read_only
from smartpad_plugin.config.model import shape_from_config
from smartpad_plugin.estimate.expect import expected_strategy
from smartpad_plugin.models.mixers import MOST_CALLS, along_paths
from smartpad_plugin.passes.spans import Spans
from smartpad_plugin.plugins import create_manager
from smartpad_plugin.samples.trie import build_trie

pytestmark = pytest.mark.usefixtures("reference_kernels")
HYBRID = partial(build_model, "lfm2", layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False)


class RunningSum(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def forward(self, hidden_states, attention_mask=None):
        assert attention_mask is None
        self.shapes.append(hidden_states.shape[:2])
        return hidden_states.cumsum(1)


@given(st.lists(st.integers(1, 20) | st.integers(1, 2000), min_size=1, max_size=24))
def test_each_sequence_starts_anew_in_few_aligned_calls(lengths):
    mixer, flat = RunningSum(), torch.arange(2.0 * sum(lengths), dtype=torch.float64).view(1, -1, 2).requires_grad_()
    with along_paths([mixer], Spans(lengths, 0, torch.device("cpu")), 16):
        found = mixer(hidden_states=flat, attention_mask=torch.ones(1))
    expected = torch.cat([part.cumsum(1) for part in flat.split(lengths, dim=1)], dim=1)
    assert torch.equal(found, expected)
    assert torch.equal(*(torch.autograd.grad(each.sum(), flat)[0] for each in (found, expected)))
    assert len(mixer.shapes) <= MOST_CALLS
    assert {width % 16 for _, width in mixer.shapes} == {0}
    assert {rows for rows, _ in mixer.shapes} <= {1, 2, 4, 8, 16, 32}  # fla compiles for each number.


def test_short_samples_are_not_padded_to_a_long_one():
    mixer, lengths = RunningSum(), [50] * 20 + [2000] + [50] * 20
    with along_paths([mixer], Spans(lengths, 0, torch.device("cpu")), 1):
        mixer(torch.zeros(1, sum(lengths), 1))
    assert sorted(mixer.shapes, key=lambda shape: shape[::-1]) == [(8, 50), (32, 50), (1, 2000)]


def test_fp8_layers_within_a_mixer_get_their_multiple(trainer):
    """`harness.fp8` says what stands in for the GPU."""
    ours = trainer(HYBRID(hidden_size=64, num_attention_heads=4))
    to_float8(ours.trainer.model)
    assert type(ours.trainer.model.model.layers[0].conv.in_proj).__name__ == "Float8Linear"
    attach(ours.trainer, head_alignment=False)
    with cuda_shape_rule() as checked:
        ours.trainer.train()
    assert checked
    assert ours.flattened


class Projecting(RunningSum):
    """Its second projection reads a state, and its result goes into another."""

    def __init__(self):
        super().__init__()
        self.projections = torch.nn.ModuleList(torch.nn.Linear(2, 2).double() for _ in range(3))

    def forward(self, hidden_states):
        first, middle, last = self.projections
        return last(super().forward(middle(first(hidden_states).cumsum(1).tanh()) + first(hidden_states.tanh())))


@given(st.lists(st.lists(st.sampled_from([1, 2, 600]), min_size=1, max_size=4), min_size=2, max_size=9))
def test_paths_get_their_whole_state_while_projections_get_each_token_once(stretches):
    rows = [np.repeat(row, row) for row in stretches]
    spans, mixer, widths = Spans(list(map(len, rows)), 3, torch.device("cpu"), build_trie(rows)), Projecting(), []
    flat = torch.randn(1, spans.total, 2, dtype=torch.float64, requires_grad=True)
    with (
        mixer.projections[1].register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[:-1].numel())),
        along_paths([mixer], spans, 16),
    ):
        output = mixer(flat)[0]
    found = torch.cat([output[places] for places in spans.places])
    expected = torch.cat([mixer(flat[:, places])[0] for places in spans.places])
    torch.testing.assert_close(found, expected)
    inputs = [flat, *mixer.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), inputs) for each in (found, expected)))
    assert {width % 16 for width in widths} == {0}
    assert not spans.forks or sum(widths) < spans.total + 16 * len(widths)


def nested(count=8):
    """A common start, two tasks, and for each a row that is the start of others and a branch of one token."""
    rng = np.random.default_rng(0)
    tools, *parts = (rng.integers(3, 100, length).tolist() for length in [70, *[40, 9, 21] * count])
    rows = []
    for task, turn, other in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        rows += [tools + task + end for end in (turn, [*turn, 2], [*turn, *other], other)]
    return [{"input_ids": ids, "labels": [-100] * 100 + ids[100:]} for ids in rows]


IN_ORDER = {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
IN_ORDER |= {"max_steps": 2, "gradient_checkpointing": True, "learning_rate": 0.01}
FAMILIES = "qwen3_5_text qwen3_next kimi_linear bailing_hybrid lfm2 nemotron_h granitemoehybrid jamba bamba falcon_h1"
FAMILIES += " mamba mamba2 falcon_mamba"


@pytest.mark.only_axolotl
@pytest.mark.parametrize("family", FAMILIES.split())
def test_each_family_shares_nested_starts(both, family):
    stock, ours, _ = both(partial(tiny_model, family), {"tokens_per_pass": 2048}, data=nested(), **IN_ORDER)
    assert ours.real_tokens < 0.3 * stock.real_tokens
    assert_same_training(ours, stock)


@pytest.mark.only_axolotl
def test_the_samples_of_packs_share_their_starts_too(trainer):
    def train(share_prefixes):
        record = trainer(tiny_model("qwen3_5_text"), nested(), **IN_ORDER | {"gradient_accumulation_steps": 1})
        attach(record.trainer, max_length=768, packing=True, share_prefixes=share_prefixes)
        record.trainer.train()
        return record

    apart, shared = train(False), train("auto")
    assert sum(shared.layer_lengths) < 0.6 * sum(apart.layer_lengths)
    assert_same_training(shared, apart)


@pytest.mark.parametrize("adapter", [False, True])
def test_qwens_projections_get_each_distinct_token_once(trainer, adapter):
    def build():
        model = tiny_model("qwen3_5_text")
        config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
        return trainer(get_peft_model(model, config) if adapter else model, nested(), **IN_ORDER)

    stock, ours, widths = build(), build(), defaultdict(int)

    def note(name, _, args):
        widths[name] += args[0].shape[:-1].numel() * (not in_probe())

    for name, module in ours.trainer.model.named_modules():
        if ".layers." in name and isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(read_only(partial(note, name)))
    attach(ours.trainer, tokens_per_pass=2048)
    for record in (stock, ours):
        record.trainer.train()
    assert any("linear_attn.out_proj" in name for name in widths)
    assert max(widths.values()) < 2 * 1.1 * ours.real_tokens < 0.7 * stock.real_tokens, "forward, and once more"
    assert_same_training(ours, stock)


@pytest.mark.parametrize("unnoticed", [False, True], ids=["the probe finds it", "the control"])
def test_a_branch_that_goes_on_from_anothers_state(both, monkeypatch, blind, said, unnoticed):
    build = Spans.__init__

    def build_joined(spans, *args):
        build(spans, *args)
        spans.paths = [np.arange(spans.total)] if spans.forks else spans.paths

    monkeypatch.setattr(Spans, "__init__", build_joined)
    if unnoticed:
        blind("check_shared")
    stock, ours, _ = both(partial(tiny_model, "qwen3_5_text"), {"tokens_per_pass": 2048}, data=nested(), **IN_ORDER)
    assert any("one branch's tokens changed the other's output" in line for line in said) != unnoticed
    with pytest.raises(AssertionError, match="loss") if unnoticed else nullcontext():
        assert_same_training(ours, stock)


def test_the_planner_counts_the_copies_that_a_mixer_holds(trainer):
    def build():
        return trainer(tiny_model("qwen3_5_text"), nested(), **IN_ORDER | {"max_steps": 4})

    stock = on_a_small_gpu(build)
    capacity = int(1.5 * stock.gpu.most)
    ours = on_a_small_gpu(build, capacity, {"memory_limit": capacity})
    assert ours.gpu.refusals == 0
    assert all(plan.real <= plan.predicted for plan in ours.plans)
    assert sum(plan.positions for plan in ours.plans if plan.step == 3) < 0.6 * 8 * 130
    assert_same_training(ours, stock)


def test_the_probe_finds_a_state_that_leaks(both, leak_state):
    leak_state()
    stock, ours, line = both(HYBRID)
    assert "changed its neighbour's output" in line
    assert_same_training(ours, stock)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "lfm2", "granitemoehybrid", "olmo_hybrid", "minimax"])
def test_the_config_alone_tells_whether_a_family_restarts_the_layers(model_type):
    model = tiny_model(model_type)
    facts = RunFacts(model=shape_from_config(model.config.to_dict(), "a config"))
    known = create_manager().hook.smartpad_model_support(model=model).has_state
    assert (expected_strategy(facts, Settings()).layout == "flatten") == known


def test_a_recurrent_layer_that_looks_ahead_keeps_the_hosts_rows(both):
    """Without its kernels, Nemotron-H in transformers 5.6 does, by less than the probe's tolerance."""

    def looking_ahead():
        model = HYBRID()
        mixer = model.model.layers[0].conv
        changing(mixer, lambda output: output + 1e-6 * output.mean(1, keepdim=True))
        return model

    stock, ours, line = both(looking_ahead, {"pad_to_multiple_of": 1})
    assert "batching = host" in line
    assert "no mask keeps padding from its recurrent layers" in line
    assert ours.lengths == stock.lengths


@pytest.fixture
def delta_net(monkeypatch):
    """Makes Qwen3-Next. fla and causal-conv1d need a GPU: functions with their arguments stand in for them."""
    code, rows = import_module("transformers.models.qwen3_next.modeling_qwen3_next"), []
    rule = code.torch_chunk_gated_delta_rule
    monkeypatch.setattr("smartpad_plugin.probe.features.has_state_kernels", lambda _: True)

    def build(heeds):
        def convolve(x, weight, bias=None, activation=None, seq_idx=None, **_):
            rows.append(len(x))
            lengths = seq_idx[0].bincount().tolist() if heeds and seq_idx is not None else [x.shape[2]]
            padded = [torch.nn.functional.pad(part, (weight.shape[-1] - 1, 0)) for part in x.split(lengths, 2)]
            parts = [torch.conv1d(part, weight[:, None], bias, groups=len(weight)) for part in padded]
            return torch.nn.functional.silu(torch.cat(parts, 2))

        def delta_rule(query, key, value, g, beta, cu_seqlens=None, **_):
            lengths = [query.shape[1]] if cu_seqlens is None else cu_seqlens.diff().tolist()
            parts = zip(*(each.split(lengths, 1) for each in (query, key, value, g, beta)), strict=True)
            return torch.cat([rule(*part, use_qk_l2norm_in_kernel=True)[0] for part in parts], 1), None

        monkeypatch.setattr(code, "causal_conv1d_fn", convolve)
        monkeypatch.setattr(code, "torch_chunk_gated_delta_rule", delta_rule)
        heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 8}
        heads |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "mlp_only_layers": [0, 1]}
        return build_model("qwen3_next", layer_types=["linear_attention", "full_attention"], **heads)

    return build, rows


@pytest.mark.parametrize("heeds", [True, False])
def test_kernels_get_the_boundaries_if_the_probe_finds_that_they_heed_them(both, delta_net, heeds):
    build, rows = delta_net
    stock, ours, _ = both(partial(build, heeds))
    assert ours.flattened
    assert (set(rows[-len(ours.batches) :]) == {1}) == heeds
    assert_same_training(ours, stock)


@pytest.mark.parametrize("heeds", [True, False])
def test_kernels_get_the_paths_of_shared_starts_in_one_row(both, delta_net, heeds):
    build, rows = delta_net
    stock, ours, _ = both(partial(build, heeds), {"tokens_per_pass": 2048}, data=nested(), **IN_ORDER)
    assert ours.real_tokens < 0.3 * stock.real_tokens
    assert (max(rows[-2 * len(ours.batches) :]) == 1) == heeds
    assert_same_training(ours, stock)
