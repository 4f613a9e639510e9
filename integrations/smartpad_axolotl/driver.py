"""Runs Axolotl for `smartpad plan --data` and `smartpad compare`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from smartpad_plugin.arrays import Ints
from smartpad_plugin.config.values import Keys
from smartpad_plugin.data.lengths import row_ids, row_lengths
from smartpad_plugin.errors import ConfigError
from smartpad_plugin.trial.driver import MOST_STREAMED, Tokenised, without_keys

from .facts import PLUGIN, host_packing_off, is_listed

_SERVICES = ("wandb", "mlflow", "hf_mlflow", "comet", "trackio", "swanlab", "otel", "tensorboard", "ray")
_OUTSIDE = (*_SERVICES, *(f"use_{name}" for name in _SERVICES), "hub_", "push_", "resume_", "auto_resume", "profiler")
_SCHEDULES = ("save", "evals_per", "eval_steps", "eval_strategy", "early_stopping", "load_best", "dynamic_checkpoint")
_HARDWARE = (
    *("bf16", "bfloat16", "fp16", "float16", "fp8", "tf32", "load_in_", "adapter", "lora_", "qlora", "peft", "gptq"),
    *("attn_", "flash_", "flex_", "sdp_", "xformers", "sage_", "torch_compile", "optimizer", "plugins", "relora"),
    *("deepspeed", "fsdp", "dp_", "tensor_parallel", "context_parallel", "sequence_parallel", "expert_parallel"),
    *("balance_labels", "quantize_", "pad_to_", "smartpad", "activation_offloading", "layer_offloading"),
)


class Axolotl:
    package = "axolotl"

    def output_dir(self, config: Mapping[str, Any]) -> str | None:
        return Keys(config).text("output_dir") or "model-out"

    def without_packing(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {**config, **host_packing_off(config)}

    def tokenise(self, config: Mapping[str, Any], limit: int, folder: Path) -> Tokenised:
        from axolotl.cli.config import load_cfg
        from axolotl.common.datasets import load_datasets, load_preference_datasets
        from axolotl.loaders import load_tokenizer

        path = folder / "config.yaml"
        path.write_text(yaml.safe_dump({**_confined(config, folder, _HARDWARE), "bf16": False}), encoding="utf-8")
        cfg = load_cfg(str(path))
        cfg.sequence_len = limit
        loaded = (load_preference_datasets if cfg.rl else load_datasets)(cfg=cfg)
        tokenizer = load_tokenizer(cfg)
        held_out = loaded.eval_dataset if not cfg.test_datasets else None
        in_order = cfg.streaming or cfg.pretraining_dataset or cfg.curriculum_sampling
        lengths, ids = _rows(loaded.train_dataset, tokenizer)
        return Tokenised(
            lengths,
            held_out_tokens=0 if held_out is None else int(_rows(held_out, tokenizer)[0].sum()),
            seed=None if in_order else next(seed for seed in (cfg.data_seed, cfg.seed, 42) if seed is not None),
            ids=ids,
        )

    def trial_config(self, config: Mapping[str, Any], steps: int, folder: Path) -> dict[str, Any]:
        plugins = list(config.get("plugins") or ())
        return {
            **_confined(config, folder),
            "plugins": plugins if is_listed(plugins) else [*plugins, PLUGIN],
            "max_steps": steps,
            "logging_steps": 1,
            "save_strategy": "no",
            "eval_strategy": "no",
        }

    def train(self, config: Path) -> None:
        from axolotl.cli.train import do_cli

        do_cli(str(config))


def _confined(config: Mapping[str, Any], folder: Path, more: tuple[str, ...] = ()) -> dict[str, Any]:
    kept = without_keys(config, *_OUTSIDE, *_SCHEDULES, *more)
    return {**kept, "output_dir": str(folder / "out"), "dataset_prepared_path": str(folder / "prepared")}


def _rows(data: Any, tokenizer: Any) -> tuple[Ints, Iterable[Sequence[int]]]:
    """The lengths of the rows, and their ids."""
    names = set(next(iter(data), ()))
    if not names or any(name.endswith("input_ids") for name in names):
        lengths = row_lengths(data, None, MOST_STREAMED)[0]
        return lengths, row_ids(data, len(lengths))
    if not ({"chosen_ids", "rejected_ids"} <= names or {"prompt", "chosen", "rejected"} <= names):
        raise ConfigError("Axolotl tokenises this kind of data only while it trains. Use `smartpad compare` for it.")
    return np.fromiter(map(len, _pair_ids(data, tokenizer)), np.int64).reshape(-1, 2), _pair_ids(data, tokenizer)


def _pair_ids(data: Any, tokenizer: Any) -> Iterator[Sequence[int]]:
    for row, side in ((row, side) for row in data for side in ("chosen", "rejected")):
        if f"{side}_ids" in row:
            yield row[f"{side}_ids"]
        else:  # For DPO the host applies its template, and leaves it to TRL to tokenise the text and to add EOS.
            answer = row[side].removesuffix(tokenizer.eos_token) + tokenizer.eos_token
            yield tokenizer(row["prompt"] + answer)["input_ids"]
