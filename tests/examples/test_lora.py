"""The host's own LoRA example trains the pretrained SmolLM2-135M in bf16, on CUDA's code path.

`make test-examples` fetches the examples and the model, and runs this on the simulated GPU.
"""

import json
import sys
from pathlib import Path

import torch
import yaml

from harness.compare import assert_close_in_bf16
from harness.hosts import HOST
from harness.models import no_dropout
from harness.watch import watching
from smartpad_plugin.config.files import load_config
from smartpad_plugin.plugins import create_manager
from smartpad_plugin.trial.driver import driver_for
from tests.gpu import conftest as gpu

varlen_calls = gpu.varlen_calls

SOURCES = Path(__file__).parents[2] / "outputs" / "sources"
MODEL, DATA, LENGTH = str(SOURCES / "SmolLM2-135M"), SOURCES / "llamafactory" / "data", 256
EXAMPLE = {"llamafactory": "train_lora/qwen3_lora_sft.yaml", "axolotl": "llama-3/lora-1b.yml"}[HOST]
CHANGED = {
    "llamafactory": {
        "model_name_or_path": MODEL,
        "template": "chatml",
        "dataset_dir": str(DATA),
        "cutoff_len": LENGTH,
        "preprocessing_num_workers": None,
    },
    "axolotl": {
        "base_model": MODEL,
        "special_tokens": {"pad_token": "<|endoftext|>"},
        "datasets": [{"path": str(DATA / "alpaca_en_demo.json"), "ds_type": "json", "type": "alpaca"}],
        "sequence_len": LENGTH,
        "dataset_num_proc": 0,
        # The simulated GPU runs neither flash-attn, bitsandbytes nor Triton.
        "attn_implementation": "sdpa",
        "optimizer": "adamw_torch",
        **{f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")},
    },
}[HOST]


def test_three_steps_have_the_stock_loss(tmp_path, monkeypatch, varlen_calls, capsys):
    driver, config = driver_for(create_manager(), HOST), load_config(SOURCES / HOST / "examples" / EXAMPLE) | CHANGED
    path = tmp_path / "config.yaml"
    path.write_text(yaml.safe_dump(driver.trial_config(config, 3, tmp_path)))
    monkeypatch.setattr(sys, "argv", ["train"])

    def train(stock):
        monkeypatch.setenv("SMARTPAD_DISABLE", str(int(stock)))
        with watching(no_dropout) as record:  # Two layouts would draw other masks.
            driver.train(path)
        assert record.trainer.args.bf16
        assert record.weights.is_cuda
        return record.detached()

    stock, ours = train(stock=True), train(stock=False)
    report = json.loads((tmp_path / "out" / "smartpad_report.json").read_text())
    with capsys.disabled():
        print(f"\n{HOST} on {torch.cuda.get_device_name()}: {report['passes']} passes for {report['stock_passes']}")
        for key in ("loss", "grad_norm"):
            print(key, *(f"{a:.4f} for {b:.4f};" for a, b in zip(ours.logged(key), stock.logged(key), strict=True)))
    assert len(stock.logged("loss")) == 3
    assert (report["batching"], report["declined"]) == ("flatten", {})
    assert report["recomputed_share"] < 1
    assert varlen_calls
    assert_close_in_bf16(ours, stock)
