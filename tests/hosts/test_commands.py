"""`smartpad plan --data` and `smartpad compare`, as processes, against the real host."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest

from harness.data import instructions
from harness.hosts import HOST
from harness.models import save_model
from harness.ranks import ROOT

SMARTPAD = str(Path(sys.executable).with_name("smartpad"))
SWEEP = os.environ.get("SMARTPAD_SWEEP")
# The stage whose samples have long starts in common, through the host's template.
SHARES = {"llamafactory": "dpo", "axolotl": "sft"}[HOST]
pytestmark = pytest.mark.slow


def smartpad(*arguments, cwd):
    environment = {**os.environ, "COLUMNS": "80", "HF_MODULES_CACHE": str(cwd / "modules")}
    return subprocess.run([SMARTPAD, *map(str, arguments)], cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_the_predicted_padding_is_what_an_epoch_reports(job, assets, tmp_path, stage):
    weightless = shutil.copytree(assets.model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    limit = 200 if HOST == "axolotl" else 64
    epoch = job(stage, steps=6, max_length=limit if stage == "sft" else 512, learning_rate=1e-3)
    result = smartpad("plan", replace(epoch, model=weightless).write_config(), "--data", "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert not (epoch.folder / "out").exists()
    data = json.loads(result.stdout)["data"]
    predicted = {each["layout"]: each for each in data["layouts"]}
    epoch = replace(epoch, steps=-(-data["samples"] // 8))
    for layout in ("host", "regroup", "flatten"):
        real = replace(epoch, keys={"smartpad": {"batching": layout}, "overwrite_output_dir": True}).run()
        report = epoch.report()
        assert report["real_tokens"] == data["real_tokens"] == real.real_tokens + report["shared_tokens"]
        shared = report["shared_tokens"] / report["real_tokens"]
        assert shared == pytest.approx(predicted[layout]["shared_token_share"], abs=0.001)
        assert shared > 0 or (stage, layout) != (SHARES, "flatten")
        assert report["padding_share"] == pytest.approx(predicted[layout]["padding_share"], abs=0.001)
    assert replace(epoch, stock=True, folder=tmp_path).run().padding == pytest.approx(
        predicted["stock"]["padding_share"]
    )
    if stage == "sft":
        whole = replace(epoch, steps=6, max_length=512, folder=tmp_path / "whole", stock=True).run().real_tokens
        assert data["cut_tokens"] == whole - data["real_tokens"] > 0


def test_code_in_a_model_folder_runs_only_if_the_config_trusts_it(job, assets, tmp_path):
    model, marker = shutil.copytree(assets.model, tmp_path / "model"), tmp_path / "ran"
    (model / "own.py").write_text(
        f"open({str(marker)!r}, 'w').close()\nimport transformers\nclass Own(transformers.PreTrainedTokenizerFast): ..."
    )
    settings = json.loads((model / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    config = job(model=model).write_config()
    assert "Traceback" not in smartpad("plan", config, "--data", cwd=tmp_path).stderr
    assert not marker.exists()
    shown = smartpad("plan", config, "--data", "trust_remote_code=true", cwd=tmp_path).stdout
    assert marker.exists()
    assert "flatten *" in shown
    assert max(map(len, shown.splitlines())) <= 80


@pytest.mark.parametrize("flags", [[], ["--packing"]] if HOST == "llamafactory" or SWEEP else [[]], ids=str)
def test_compare(job, tmp_path, flags):
    uploads = {"push_to_hub": True, "report_to": "wandb"} if HOST == "llamafactory" else {"wandb_project": "none"}
    run = job(keys={**uploads, "hub_model_id": "none/none", "save_strategy": "steps", "save_steps": 1}, evaluate=True)
    config = run.write_config()
    assert (
        "inside the run's `output_dir`" in smartpad("compare", config, "--out", run.folder / "out", cwd=tmp_path).stderr
    )
    result = smartpad("compare", config, "--steps", "3", "--out", "result", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("smartpad packs" if flags else "smartpad removes the padding")
    assert ("not meant to match" if flags else "The training is the same") in result.stdout
    assert ": step 3 of 3" in result.stderr
    assert not (run.folder / "out").exists()
    assert sorted(path.name for path in tmp_path.rglob("*.*")) == ["compare.html", "compare.json"]
    saved = json.loads((tmp_path / "result" / "compare.json").read_text())
    first, second = saved["runs"]
    assert [first["batching"], second["batching"]] == (["flatten", "packing"] if flags else [None, "flatten"])
    assert len(first["steps"]) == len(second["steps"]) == 3
    if not flags:
        assert saved["largest_loss_difference"] < 1e-4
        assert [step["real_tokens"] for step in first["steps"]] == [step["real_tokens"] for step in second["steps"]]
        assert second["padding_share"] < first["padding_share"] / 5


@pytest.mark.only_llamafactory
def test_a_side_that_crashes_is_named_and_its_log_saved(job, tmp_path):
    result = smartpad("compare", job().write_config(), "stock:template=none_such", "--out", "result", cwd=tmp_path)
    assert result.returncode == 2
    assert "on the side `stock`, llamafactory stopped: ValueError: Template none_such" in result.stderr
    assert result.stderr.endswith("Its log is in result/stock.log\n")
    assert "Traceback" in (tmp_path / "result" / "stock.log").read_text()


@pytest.mark.only_llamafactory
@pytest.mark.sweep
def test_compare_under_zero_3_on_cpu_ranks(job, tmp_path, monkeypatch):
    """The gather of a small bias overtakes that of its large weight."""
    shape = {"hidden_size": 384, "intermediate_size": 1536, "attention_bias": True, "mlp_bias": True}
    model = save_model(tmp_path / "model", instructions(43), **shape, num_hidden_layers=4)
    # `harness.ranks.spare_deepspeed_build` says why, and cannot reach the command's ranks.
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nif 'RANK' in os.environ:\n    __import__('harness.ranks').ranks.spare_deepspeed_build()"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (tmp_path, ROOT))))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    keys = {"ddp_backend": "gloo", "deepspeed": str(ROOT / "configs" / "deepspeed" / "zero3.json")}
    config = job(model=model, keys=keys, micro_batch=2, accumulation=1).write_config()
    result = smartpad("compare", config, "--steps=2", "--world-size=2", cwd=tmp_path)
    assert "The training is the same: loss, gradient norm and gradient agree" in result.stdout, (
        result.stdout + result.stderr
    )


@pytest.mark.parametrize("flags", [[], ["--world-size", "2"]], ids=str)
def test_ctrl_c_leaves_no_process_behind(job, tmp_path, flags):
    command = [SMARTPAD, "compare", str(job().write_config()), *flags]
    environment = {**os.environ, "TMPDIR": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    # A job that a shell starts in the background ignores Ctrl-C, and its children would inherit that.
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal
    ) as process:
        while len(family := psutil.Process(process.pid).children(recursive=True)) < (3 if flags else 1):
            assert process.poll() is None
            time.sleep(0.2)
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("stock: starting\nsmartpad: interrupted.\n", 130)
    assert all(member.status() == psutil.STATUS_ZOMBIE for member in psutil.wait_procs(family, timeout=2)[1])
    assert not list(tmp_path.glob("smartpad-*"))
