"""Runs Axolotl for `smartpad plan --data` and `smartpad compare`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from smartpad_plugin.arrays import Ints
from smartpad_plugin.config.values import Keys
from smartpad_plugin.data.lengths import label_counts, row_ids, row_lengths
from smartpad_plugin.errors import ConfigError
from smartpad_plugin.trial.driver import MOST_STREAMED, Packed, Tokenised, shuffled, without_keys

from .conversations import collated
from .keys import PLUGIN, host_packing_off, is_listed, isolation_hint, sequence_len

_SERVICES = ("wandb", "mlflow", "hf_mlflow", "comet", "trackio", "swanlab", "otel", "tensorboard", "ray")
_OUTSIDE = (*_SERVICES, *(f"use_{name}" for name in _SERVICES), "hub_", "push_", "resume_", "auto_resume", "profiler")
_SCHEDULES = ("save", "evals_per", "eval_steps", "eval_strategy", "early_stopping", "load_best", "dynamic_checkpoint")
_HARDWARE = (
    *("bf16", "bfloat16", "fp16", "float16", "fp8", "tf32", "load_in_", "adapter", "lora_", "qlora", "peft", "gptq"),
    *("attn_", "flash_", "flex_", "sdp_", "xformers", "sage_", "torch_compile", "optimizer", "plugins", "relora"),
    *("deepspeed", "fsdp", "dp_", "tensor_parallel", "context_parallel", "sequence_parallel", "expert_parallel"),
    *("balance_labels", "quantize_", "pad_to_", "smartpad", "activation_offloading", "layer_offloading"),
)
_ATTENTION_FLAGS = ("flash_attention", "flex_attention", "xformers_attention", "sage_attention")
_IN_ONE_ROW = ("flash", "flex", "xformers", "sage")
_PACKING_DEFAULTS = {"bin_size": 200, "group_size": 100_000}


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
        seed = None if in_order else next(seed for seed in (cfg.data_seed, cfg.seed, 42) if seed is not None)
        if cfg.processor_type and cfg.skip_prepare_dataset and not cfg.rl:
            return replace(collated(cfg, loaded.train_dataset, tokenizer), seed=seed)
        lengths, ids = _rows(loaded.train_dataset, tokenizer)
        held_out_tokens = 0 if held_out is None else int(_rows(held_out, tokenizer)[0].sum())
        return Tokenised(lengths, held_out_tokens, seed, ids, _labels(loaded.train_dataset, tokenizer, lengths))

    def packed(self, config: Mapping[str, Any], samples: Tokenised, folder: Path) -> Packed:
        from axolotl.utils.samplers import MultipackBatchSampler

        keys, lengths = Keys(config), samples.lengths[:, 0]
        size, order = keys.count("micro_batch_size") or 1, shuffled(len(lengths), samples.seed).tolist()
        if not keys.flag("sample_packing"):  # `batch_flattening` joins the rows of each micro-batch.
            batches = [[order[start : start + size]] for start in range(0, len(order), size)]
        else:
            # Where attention takes boundaries, a micro-batch is one long row.
            attention = f"{keys.text('attn_implementation')} {keys.first_set(*_ATTENTION_FLAGS)}"
            in_rows = keys.flag("multipack_real_batches", default=not any(kind in attention for kind in _IN_ONE_ROW))
            rows, capacity = size if in_rows else 1, sequence_len(keys) * (1 if in_rows else size)
            options = {name: keys.count(f"sample_packing_{name}") or usual for name, usual in _PACKING_DEFAULTS.items()}
            sequential = keys.flag("sample_packing_sequentially")
            sampler = MultipackBatchSampler(order, rows, capacity, lengths, sequential=sequential, **options)
            batches = sampler.generate_batches()
            steps = keys.count("gradient_accumulation_steps") or 1
            batches = batches[: len(batches) // steps * steps or None]  # The host leaves a short last step out.
        if not batches:
            raise ConfigError("the data does not fill one micro-batch of the host's packs. Lower `sequence_len`.")
        filled = [[int(lengths[row].sum()) for row in batch] for batch in batches]
        tokens, counts, widths = (np.array(list(map(measure, filled))) for measure in (sum, len, max))
        if isolation_hint(keys):
            return Packed(tokens, counts, widths, counts, Tokenised(np.concatenate(filled)[:, None]))
        held, ids = [sample for batch in batches for row in batch for sample in row], list(samples.ids)
        taken = Tokenised(samples.lengths[held], ids=(ids[sample] for sample in held if ids))
        return Packed(tokens, counts, widths, np.array([sum(map(len, batch)) for batch in batches]), taken)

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


def _labels(data: Any, tokenizer: Any, lengths: Ints) -> Ints | None:
    if lengths.shape[1] == 1 or "prompt" not in next(iter(data), ()):
        return label_counts(data, len(lengths))
    prompts = np.fromiter((len(tokenizer(row["prompt"])["input_ids"]) for row in data), np.int64)
    return (lengths - prompts[:, None]).clip(0).sum(axis=1)


def _pair_ids(data: Any, tokenizer: Any) -> Iterator[Sequence[int]]:
    for row, side in ((row, side) for row in data for side in ("chosen", "rejected")):
        if f"{side}_ids" in row:
            yield row[f"{side}_ids"]
        else:  # For DPO the host applies its template, and leaves it to TRL to tokenise the text and to add EOS.
            answer = row[side].removesuffix(tokenizer.eos_token) + tokenizer.eos_token
            yield tokenizer(row["prompt"] + answer)["input_ids"]
