"""Shared prefixes in a plain Trainer."""

import json
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.compare import assert_same_training
from harness.fp8 import cuda_shape_rule, to_float8
from harness.models import build_model
from smartpad_plugin import ConfigError, attach
from smartpad_plugin.hooktypes import ModelSupport
from smartpad_plugin.models.loss.objective import Tokens
from smartpad_plugin.models.runner import ModelSetup, run_pass
from smartpad_plugin.passes.build import build_pass
from smartpad_plugin.passes.spans import pick
from smartpad_plugin.planning.rounding import Rounding
from smartpad_plugin.samples.rows import take_samples
from smartpad_plugin.step.layout import StepLayout

SAMPLE = st.lists(st.tuples(st.sampled_from([5, 6]), st.sampled_from([-100, 5, 6, 7])), min_size=1, max_size=9)


@pytest.fixture(scope="module")
def model():
    return build_model("mistral", sliding_window=4).double()


@settings(max_examples=60)
@given(st.lists(st.tuples(SAMPLE, st.integers(1, 9)), min_size=1, max_size=6), st.booleans())
def test_every_label_has_its_own_context_and_weight(model, drawn, skips):
    """Two ids give samples that are equal, that begin others, and that have equal tokens under other labels."""
    first, denominator = drawn[0]
    drawn = [*drawn, (first, 2), (first[: len(first) // 2 + 1], 3), ([(each, 7) for each, _ in first], denominator)]
    batches = [
        {"input_ids": ids[None], "labels": labels[None], "attention_mask": torch.ones_like(ids)[None]}
        for ids, labels in (torch.tensor(sample).T for sample, _ in drawn)
    ]
    samples = replace(take_samples(batches, 1), denominators=np.array([each for _, each in drawn]))
    shape = StepLayout(Rounding(4, 4), True, trie=samples.trie).one_pass(samples.lengths, 1000)
    each = build_pass(samples, shape, 0, 4)
    rows = [batch["input_ids"][0].tolist() for batch in batches]
    assert each.real_tokens - each.shared_tokens == len({tuple(r[: n + 1]) for r in rows for n in range(len(r))})

    def alone(batch):
        logits = model(batch["input_ids"]).logits[0, :-1]
        return torch.nn.functional.cross_entropy(logits, batch["labels"][0, 1:], reduction="sum")

    expected = sum(alone(batch) / denominator for batch, (_, denominator) in zip(batches, drawn, strict=True))
    setup = ModelSetup({model: ModelSupport()}, Tokens("smartpad", skips))
    found = run_pass(each, setup, lambda given: model(**given, use_cache=False)).loss
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (found, expected)]
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


CASES = {
    "sdpa": ({}, {}, {}),
    "eager with a cap on the scores": ({"kind": "gemma2", "attention": "eager", "sliding_window": 20}, {}, {}),
    "a window": ({"kind": "mistral", "sliding_window": 9}, {}, {}),
    "experts": ({"kind": "mixtral"}, {}, {}),
    "checkpointing": ({}, {}, {"gradient_checkpointing": True}),
    "reentrant": ({}, {}, {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}),
    "full logits": ({}, {"skip_unlabelled": False}, {}),
    "the host's number of passes": ({}, {"tokens_per_pass": None}, {}),
    "a micro-batch of one": ({}, {"tokens_per_pass": 512}, {"per_device_train_batch_size": 1}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_training_is_the_same_on_fewer_tokens(both, prompted, case):
    shape, chosen, arguments = (dict(each) for each in CASES[case])
    model = partial(build_model, shape.pop("kind", "llama"), **shape)
    evaluation = {"eval_strategy": "steps", "eval_steps": 4, "options": {"eval_dataset": prompted()}}
    stock, ours, _ = both(model, chosen, data=prompted(), **evaluation, **arguments)
    assert_same_training(ours, stock)
    assert ours.real_tokens < 0.85 * stock.real_tokens
    assert ours.evaluated_tokens < 0.85 * stock.evaluated_tokens


def test_a_dialogue_that_is_split_by_turn_is_computed_once(both):
    rng = random.Random(0)
    ids = [rng.randrange(3, 384) for _ in range(240)]
    turns = [
        {"input_ids": ids[:end], "attention_mask": [1] * end, "labels": [-100] * (end - 15) + ids[end - 15 : end]}
        for end in range(40, 241, 40)
    ]
    stock, ours, _ = both(data=turns, per_device_train_batch_size=3, gradient_accumulation_steps=2)
    assert_same_training(ours, stock)
    assert ours.real_tokens == 4 * len(ids)


@pytest.mark.parametrize(("setting", "shares"), [("auto", False), (True, True), (False, False)])
def test_a_short_start_is_shared_only_on_demand(both, prompted, setting, shares):
    stock, ours, _ = both(settings={"share_prefixes": setting}, data=prompted(start=8))
    assert_same_training(ours, stock)
    assert ours.flattened
    assert (ours.real_tokens < stock.real_tokens) == shares


@pytest.mark.parametrize("off", [{"share_prefixes": False}, {"batching": "host"}, {"batching": "regroup"}])
def test_it_can_be_turned_off(both, prompted, said, off):
    stock, ours, _ = both(settings=off, data=prompted())
    assert ours.real_tokens == stock.real_tokens
    assert any("share_prefixes = false" in line for line in said)


def test_the_logs_and_the_report_count_what_was_saved(both, prompted, tmp_path):
    stock, ours, _ = both(data=prompted())
    report = json.loads((tmp_path / "smartpad_report.json").read_text())
    assert report["real_tokens"] == stock.real_tokens
    assert report["shared_tokens"] == stock.real_tokens - ours.real_tokens > 0
    assert report["padding_share"] == pytest.approx(ours.padding)
    assert len(ours.logged("shared_token_share")) == 4
    assert np.mean(ours.logged("shared_token_share")) == pytest.approx(
        1 - ours.real_tokens / stock.real_tokens, abs=0.1
    )


@pytest.mark.parametrize("skip", [True, False])
def test_fp8_layers_get_their_multiple(trainer, prompted, skip):
    """`harness.fp8` says what stands in for the GPU."""
    ours = trainer(data=prompted())
    to_float8(ours.trainer.model)
    attach(ours.trainer, head_alignment=False, skip_unlabelled=skip)
    with cuda_shape_rule() as checked:
        ours.trainer.train()
    assert checked
    assert min(ours.logged("shared_token_share")) > 0


@pytest.mark.parametrize("bf16", [False, True])
def test_the_probe_finds_branches_that_see_each_other(both, prompted, said, join_branches, bf16):
    join_branches()
    stock, ours, line = both(data=prompted(), bf16=bf16, max_steps=1)
    assert "batching = flatten" in line
    assert any("share_prefixes = false: in the probe, one branch's tokens changed the other's" in x for x in said)
    assert ours.real_tokens == stock.real_tokens


def test_the_probe_finds_a_start_that_gets_no_gradient_from_its_branches(both, prompted, said, monkeypatch):
    monkeypatch.setattr("smartpad_plugin.models.attention.bucketed.pick", lambda lines, index: lines.detach()[index])
    stock, ours, line = both(data=prompted())
    assert "batching = flatten" in line
    assert any("share_prefixes = false: in the probe, the gradient changed" in each for each in said)
    assert_same_training(ours, stock)


def test_the_control_in_which_they_do_trains_otherwise(both, prompted, join_branches):
    join_branches(unnoticed=True)
    stock, ours, _ = both(data=prompted())
    with pytest.raises(AssertionError, match="loss"):
        assert_same_training(ours, stock)


def test_true_stops_where_sharing_is_not_exact(both, join_branches):
    join_branches()
    with pytest.raises(ConfigError, match=r"`smartpad.share_prefixes: true` cannot give.*Use auto or false"):
        both(settings={"share_prefixes": True})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_gradient_of_a_shared_token_is_summed_in_float32(dtype):
    lines = torch.ones(2, 4, dtype=dtype, requires_grad=True)
    index = torch.zeros(4096, dtype=torch.long)
    (ours,), (plain,) = (torch.autograd.grad(f(lines, index).sum(), lines) for f in (pick, torch.embedding))
    assert ours[0, 0] == 4096
    assert plain[0, 0] < 4096
