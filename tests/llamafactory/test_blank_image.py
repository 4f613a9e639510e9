"""LLaMA-Factory gives every batch of a vision-language model an image, so that the tower runs on each rank."""

from dataclasses import replace

import pytest
import torch

from harness.compare import assert_same_training
from harness.families import TEMPLATES, save_family
from harness.ranks import ROOT, run_on_ranks
from harness.vision import save_conversations
from smartpad_plugin import read_only

# With weight decay, a gradient of zero moves a weight, and no gradient does not.
TRAINS_TOWER = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False, "weight_decay": 0.5}
ON_RANKS = [("ddp", "qwen3_5", False), ("zero3", "qwen3_vl", True), ("zero3", "qwen3_5", False)]


@pytest.fixture(scope="module")
def make(job, tmp_path_factory):
    """Of 24 rows in their order, only one of the second step has an image."""
    folder = tmp_path_factory.mktemp("blank")
    rows = save_conversations(folder, [row == 8 for row in range(24)])
    models = {family: save_family(folder / family, family) for family in ("qwen3_5", "qwen3_vl", "gemma3", "llava")}

    def make_pair(family, accumulation=4, **keys):
        keys |= {"disable_shuffling": True, "adam_epsilon": 1e-2}
        options = {"micro_batch": 2, "accumulation": accumulation, "optimizer": "adamw_torch", "learning_rate": 0.01}
        ours = job(
            "vision",
            model=models[family],
            data=rows,
            keys=keys,
            llamafactory={"template": TEMPLATES[family]},
            **options,
        )
        return ours, replace(ours, stock=True, folder=ours.folder / "stock")

    return make_pair


def steps_with_images(record):
    return {step for step, batch in zip(record.steps, record.layer_batches, strict=True) if "pixel_values" in batch}


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "llava"])
def test_a_tower_that_trains_gets_the_hosts_updates(make, family):
    ours, host = (each.run() for each in make(family, **TRAINS_TOWER))
    assert (steps_with_images(ours), steps_with_images(host)) == ({1}, {0, 1, 2})
    assert ours.padding < host.padding / 4
    assert_same_training(ours, host)


def test_the_control_whose_tower_does_not_run_fails(make, monkeypatch):
    monkeypatch.setattr("smartpad_plugin.models.tower.Tower.idling", lambda *_: torch.enable_grad())
    ours, host = (each.run() for each in make("llava", **TRAINS_TOWER))
    with pytest.raises(AssertionError):
        assert_same_training(ours, host)


def test_a_tower_that_cannot_idle_is_found_by_the_probe(make, monkeypatch, said):
    monkeypatch.setattr("smartpad_plugin.models.tower._FEATURES", ())
    ours, host = (each.run(lambda _: None) for each in make("llava", **TRAINS_TOWER))  # No plan foresees this.
    assert any("batching = host: the probe failed" in line for line in said)
    assert_same_training(ours, host)


def test_a_frozen_tower_runs_only_for_real_images(make):
    calls = []

    def watch(trainer):
        trainer.model.model.visual.register_forward_hook(read_only(lambda *_: calls.append(trainer.state.global_step)))

    ours, host = make("qwen3_5")
    assert_same_training(ours.run(watch), host.run())
    assert set(calls) == {1}


@pytest.fixture(scope="module")
def on_ranks(make, tmp_path_factory):
    keys = {"ddp": TRAINS_TOWER, "zero3": {"deepspeed": str(ROOT / "configs" / "deepspeed" / "zero3.json")}}
    jobs = {
        (engine, family, each.stock): each
        for engine, family, _ in ON_RANKS
        for each in make(family, 2, ddp_backend="gloo", **keys[engine])
    }
    return run_on_ranks(jobs, tmp_path_factory.mktemp("blank-ranks"), seconds=600)


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "family", "flat"), ON_RANKS)
def test_only_one_rank_draws_an_image(on_ranks, engine, family, flat):
    ranks, stock = on_ranks[engine, family, False], on_ranks[engine, family, True]
    assert [steps_with_images(record) for record in ranks] == [{1}, set()]
    for ours, host in zip(ranks, stock, strict=True):
        assert ours.wrapper == ("DistributedDataParallel" if engine == "ddp" else "DeepSpeedEngine")
        assert {len(batch["input_ids"]) for batch in ours.layer_batches} == {1} or not flat
        assert_same_training(ours, host)
