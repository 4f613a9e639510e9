"""Axolotl's other entry points, and other plugins beside smartpad."""

import pytest
from axolotl.core.trainers import AxolotlTrainer
from axolotl.integrations.base import BasePlugin, PluginManager
from axolotl.utils.collators import DataCollatorForSeq2Seq

from harness.compare import assert_same_training
from harness.hosts import PLUGIN


class MarkingCollator(DataCollatorForSeq2Seq):
    def __call__(self, features, return_tensors=None):
        batch = super().__call__(features, return_tensors)
        batch["input_ids"][:, 0] = 5
        return batch


class OwnCollator(BasePlugin):
    def get_collator_cls_and_kwargs(self, cfg, is_eval=False):
        return MarkingCollator, {}


class LateCollator(BasePlugin):
    def post_trainer_create(self, cfg, trainer):
        trainer.data_collator = MarkingCollator(trainer.processing_class)


class DoublingTrainer(AxolotlTrainer):
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


class OwnTrainer(BasePlugin):
    def get_trainer_cls(self, cfg):
        return DoublingTrainer


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("other", [OwnCollator, LateCollator, OwnTrainer])
def test_beside_another_plugin(job, monkeypatch, other, first):
    name = f"{__name__}.{other.__name__}"

    def run(plugins, **keys):
        monkeypatch.setattr(PluginManager.get_instance(), "plugins", {})
        return job(steps=2, keys={"plugins": plugins, **keys}).run()

    both = [PLUGIN, name] if first else [name, PLUGIN]
    ours, alone, auto = run(both, pad_to_multiple_of=40), run([name]), run(both)
    assert {length % 40 for length in ours.lengths} == {0}
    assert auto.logged("loss") == pytest.approx(alone.logged("loss"), rel=1e-4)
    assert ours.logged("loss") == pytest.approx(alone.logged("loss"), rel=1e-4)
    if other is OwnTrainer:
        assert type(ours.trainer) is DoublingTrainer
        assert auto.lengths == alone.lengths  # A soft rule leaves a loss that is not known as it is.
    else:
        assert {int(batch["input_ids"][0, 0]) for batch in ours.batches + auto.batches} == {5}


@pytest.mark.parametrize(("setting", "multiple"), [(40, 40), ("auto", 16)])
def test_axolotl_evaluate(job, said, setting, multiple):
    ours = job(evaluate=True, keys={"pad_to_multiple_of": setting}, command_name="evaluate").run()
    assert not ours.batches
    lengths = [batch["input_ids"].shape[1] for batch in ours.eval_layer_batches]
    assert {length % multiple for length in lengths} == {0} != {length % 64 for length in lengths}
    assert f"INFO smartpad: pad_to_multiple_of = {multiple}" in said


def test_ray_is_warned_of(job, said):
    from smartpad_axolotl import SmartPadPlugin

    SmartPadPlugin().register({"base_model": str(job().model), "use_ray": True})
    assert any(line.startswith("WARNING") and "not tested under Ray" in line for line in said)


def test_a_packed_stream_keeps_the_length_limit(job, said):
    keys = {"streaming": True, "sample_packing": True, "smartpad": {"packing": True}}
    assert max(job(max_length=208, micro_batch=1, steps=8, keys=keys).run().layer_lengths) <= 208
    assert any("longer than `sequence_len` and were dropped" in line for line in said)


def test_offloaded_checkpoints_are_left_as_they_are(job):
    options = {"axolotl": {"activation_offloading": "legacy"}, "checkpointing": True}
    ours = job(keys={"smartpad": {"memory_limit": "1GB"}}, **options)
    assert_same_training(ours.run(), job(stock=True, **options).run())
    assert ours.report()["recomputed_share"] == 1
