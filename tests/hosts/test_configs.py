"""The FP8 and Ulysses files in configs/, with a tiny model. `harness.fp8` says what stands in for the GPU.

The Ulysses files need four ranks, and are part of `make test-sweep`. `make test` trains LLaMA-Factory's at degree 2.
"""

import math
import os
import subprocess

import pytest
import yaml
from transformers import Trainer

from harness.compare import assert_same_training
from harness.data import instructions
from harness.fp8 import cuda_shape_rule
from harness.graphs import counting_graphs
from harness.hosts import HOST
from harness.models import save_model
from harness.ranks import ROOT, run_on_ranks
from smartpad_plugin.config.launch import environment_of
from smartpad_plugin.inspection.precision import fp8_layers
from tests.hosts.rank_jobs import FromFile, MeshOnCpu
from tests.hosts.ulysses import TrainerScript

SWEEP = os.environ.get("SMARTPAD_SWEEP")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Compiling takes time for every layer."""
    return save_model(tmp_path_factory.mktemp("one-layer"), instructions(43), num_hidden_layers=1)


@pytest.fixture
def from_file(job, model):
    return lambda name, **options: FromFile(**vars(job(model=model, lora=True, **options)), name=name)


def test_the_fp8_file_trains_a_compiled_float8_model_in_few_sizes(from_file, said, monkeypatch):
    if HOST == "axolotl":  # It asks for a GPU.
        monkeypatch.setattr("axolotl.cli.config.compute_supports_fp8", lambda: True)
        patched_for_good = "create_accelerator_and_postprocess"
        monkeypatch.setattr(Trainer, patched_for_good, getattr(Trainer, patched_for_good))
    with counting_graphs() as counted:
        ours = from_file("qwen2_5_7b_fp8.yaml").run()
    assert [math.isfinite(loss) for loss in ours.logged("loss")] == [True, True]
    assert len(list(fp8_layers(ours.trainer.model))) >= 6
    assert 0 < counted["graphs"] <= 4
    assert ours.flattened
    assert {length % 16 for length in ours.lengths} == {0}
    assert not any(line.startswith("WARNING") and "FP8" in line for line in said)


def test_a_compiled_model_with_checkpointing_trains_as_the_stock_host(job, model):
    options = {"model": model, "checkpointing": True, "micro_batch": 1, "accumulation": 8, "steps": 4}
    with counting_graphs() as counted:
        ours = job(keys={"torch_compile": True, "torch_compile_backend": "aot_eager"}, **options).run()
    assert 0 < counted["graphs"] <= 4
    assert ours.flattened
    assert_same_training(ours, job(stock=True, **options).run())


@pytest.mark.only_llamafactory
def test_accelerates_file_for_torchao_turns_fp8_on(job):
    variables = environment_of(yaml.safe_load((ROOT / "configs" / "accelerate" / "fp8_torchao.yaml").read_text()))
    del variables["WORLD_SIZE"]
    with cuda_shape_rule() as checked:
        ours = job(steps=1, variables=variables).run()
    assert checked
    assert {fp8.recipe for _, fp8 in fp8_layers(ours.trainer.model)} == {"tensorwise"}


@pytest.mark.slow
@pytest.mark.only_llamafactory
@pytest.mark.sweep
def test_the_command_line_trains_in_fp8(job):
    result = subprocess.run(job(steps=2, keys={"fp8": True}).command(), capture_output=True, text=True, check=True)
    assert "smartpad: 14 layers are FP8" in result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.sweep
def test_the_ulysses_file_gives_each_of_four_ranks_a_quarter(from_file, tmp_path):
    ours = MeshOnCpu(from_file("qwen2_5_7b_ulysses4.yaml", keys={"ddp_backend": "gloo"}))
    first, *others = run_on_ranks({"file": ours}, tmp_path, ranks=4, seconds=600)["file"]
    assert [math.isfinite(loss) for loss in first.logged("loss")] == [True, True]
    for rank, record in enumerate(others, start=1):
        assert record.layer_lengths == first.layer_lengths
        assert any(batch["position_ids"][0, 0] > 0 for batch in record.layer_batches), rank


# Only its accelerate is new enough.
@pytest.mark.slow
@pytest.mark.only_axolotl
@pytest.mark.sweep
def test_accelerates_ulysses_file_shards_a_trainer_script(model, tmp_path):
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    jobs = {"ours": TrainerScript(model, attached=True), "by hand": TrainerScript(model, attached=False)}
    found = run_on_ranks(jobs, tmp_path, "accelerate:ulysses4.yaml", ranks=4, seconds=600)
    assert_same_training(found["ours"][0], found["by hand"][0])
    for rank, record in enumerate(found["ours"]):
        assert record.wrapper == "DeepSpeedEngine"
        assert len(set(record.lengths)) > 1
        assert [batch["position_ids"][0, 0] for batch in record.batches] == [rank * n for n in record.lengths]
