"""The README's table: the pretrained SmolLM2-135M on the hosts' own example configs, stock and with smartpad."""

import argparse
import json
import os
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.hosts import HOST
from smartpad_plugin.config.files import load_config
from smartpad_plugin.plugins import create_manager
from smartpad_plugin.trial.driver import driver_for

from .datasets import load
from .report import print_table
from .turns import in_turns, ratio
from .unmasked import attending_by_sample

MODEL, MEMORY_LIMIT, SYSTEM_PROMPT = "HuggingFaceTB/SmolLM2-135M", "8GB", 1000
FOLDER = Path("outputs", "examples").resolve()


def llamafactory_rows(sources: Path, tokenizer: Any, steps: int) -> dict[str, dict[str, Any]]:
    root = sources / "llamafactory"
    on_a_cpu = {"model_name_or_path": str(FOLDER / "model"), "template": "chatml", "dataset_dir": str(root / "data")}
    on_a_cpu |= {"bf16": False, "use_cpu": True, "dataloader_num_workers": 0, "preprocessing_num_workers": None}
    sft, dpo = (load_config(root / f"examples/train_lora/qwen3_lora_{each}.yaml") | on_a_cpu for each in ("sft", "dpo"))
    # Long samples get half the example's step, and only the data that is trained on, so that `plan` sees the same.
    shorter = {"gradient_accumulation_steps": 4, "max_samples": 4 * steps}
    text = " ".join(row["output"] for row in load(root / "data", "alpaca")[-40:])
    system = {"dataset": "alpaca_en_demo", "default_system": tokenizer.decode(tokenizer.encode(text)[:SYSTEM_PROMPT])}
    whole = {"dataset": "glaive_toolcall_en_demo", "train_on_prompt": True, "disable_gradient_checkpointing": True}
    return {"sft": sft, "worst": sft | shorter | whole, "system": sft | shorter | system, "dpo": dpo | shorter}


def axolotl_rows(sources: Path, tokenizer: Any, steps: int) -> dict[str, dict[str, Any]]:
    data = {"path": str(sources / "llamafactory/data/alpaca_en_demo.json"), "ds_type": "json", "type": "alpaca"}
    own = {"base_model": str(FOLDER / "model"), "datasets": [data], "special_tokens": {"pad_token": "<|endoftext|>"}}
    own |= {"bf16": False, "attn_implementation": "sdpa", "dataloader_num_workers": 0, "dataset_num_proc": 0}
    own |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")}  # They need a GPU.
    own |= {"micro_batch_size": 1, "gradient_accumulation_steps": 1}
    return {"qlora": load_config(sources / "axolotl/examples/llama-3/qlora-1b.yml") | own}


def train(config: Path, stock: bool) -> None:
    os.environ["SMARTPAD_DISABLE"] = str(int(stock))
    with attending_by_sample() if stock and load_config(config).get("sample_packing") else nullcontext():
        driver_for(create_manager(), str(HOST)).train(config)


def estimate(config: Path) -> str:
    command = [Path(sys.executable).with_name("smartpad"), "plan", config, "--data", "--json"]
    if load_config(config).get("sample_packing"):  # Like the peer, it then has no dense mask.
        command.insert(3, "attn_implementation=flash_attention_2")
    return f"{json.loads(subprocess.check_output(command))['data']['estimated_speedup']:.2f}×"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", type=Path, required=True, help="a folder with the source releases of both hosts")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="*", help="the names of the rows to run")
    args = parser.parse_args()
    tokenizer, steps, table = AutoTokenizer.from_pretrained(MODEL), args.rounds + 1, []
    tokenizer.save_pretrained(FOLDER / "model")
    # The hosts would keep its bf16, which most CPUs only emulate.
    AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).save_pretrained(FOLDER / "model")
    rows = (llamafactory_rows if HOST == "llamafactory" else axolotl_rows)(args.sources.resolve(), tokenizer, steps)
    for name in (each for each in rows if each in (args.only or rows)):
        config = rows[name] | {"smartpad": {"memory_limit": MEMORY_LIMIT}}
        path = FOLDER / f"{name}.yaml"
        path.write_text(
            yaml.safe_dump(driver_for(create_manager(), str(HOST)).trial_config(config, steps, FOLDER / name))
        )
        stock, ours = in_turns([partial(train, path, each) for each in (True, False)], args.rounds)[..., 0]
        print(name, stock.round(1), ours.round(1), file=sys.stderr)
        table.append([name, f"{stock.mean():.0f} s", ratio(stock, ours), estimate(path)])
    print_table([f"{HOST}, one thread", "A stock step", "Speed with smartpad", "plan's estimate"], table)


if __name__ == "__main__":
    main()
