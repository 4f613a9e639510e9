"""What `smartpad plan --data` says of a workload, from the config by which a host would train it."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from smartpad_plugin.cli.plan import planned
from smartpad_plugin.estimate.data import load_data, save_data, save_packs
from smartpad_plugin.plugins import create_manager
from smartpad_plugin.trial.driver import Packed, Tokenised

from .workloads import PACK, Sample, Workload


def plan_for(workload: Workload, gigabytes: int) -> dict[str, Any]:
    """The row of the table by GPU. The workload's samples take the place of those that a host would tokenise."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(workload.setup.shape))
        _save(workload, folder)
        with mock.patch("smartpad_plugin.cli.plan._tokenised", lambda *_: nullcontext(load_data(folder, 0))):
            found = planned(create_manager(), _config(workload, name), {}, with_data=True, gpus=[gigabytes * 2**30])
    return found["gpus"][0]


def _config(workload: Workload, model: str) -> dict[str, Any]:
    """Axolotl's has TRL's DPO and the packs, and LLaMA-Factory's the weights in float32."""
    setup, shared = workload.setup, {"gradient_accumulation_steps": workload.accumulation, "bf16": True}
    shared |= {"smartpad": dict(workload.settings)}
    if setup.batches == "rows":
        own = {"model_name_or_path": model, "do_train": True, "cutoff_len": 2**20, "pure_bf16": setup.bits == 16}
        own |= {"finetuning_type": "lora" if setup.rank else "full", "lora_rank": setup.rank}
        own |= {"quantization_bit": 4} if setup.bits == 4 else {}
        return shared | own | {"per_device_train_batch_size": workload.micro_batch}
    own = {"base_model": model, "micro_batch_size": workload.micro_batch, "gradient_checkpointing": True}
    own |= {"adapter": "lora", "lora_r": setup.rank, "lora_target_linear": True, "lora_mlp_kernel": False}
    by_kind = {"pairs": {"rl": "dpo", "sequence_len": 2**20}, "packs": {"sample_packing": True, "sequence_len": PACK}}
    return shared | own | by_kind[setup.batches]


def _save(workload: Workload, folder: Path) -> None:
    drawn = [list(_samples_in(row)) for row in workload.samples()]
    samples = [sample for row in drawn for sample in row]
    lengths = np.array([list(map(len, rows)) for rows, _ in samples])
    ids, labels = [row for rows, _ in samples for row in rows], np.array([count for _, count in samples])
    tokenised = Tokenised(lengths, ids=ids, labels=labels)
    save_data(folder, tokenised, np.arange(len(lengths)), tokenised)
    if workload.setup.batches == "packs":
        widths = np.full(len(drawn), PACK)
        save_packs(folder, Packed(widths, np.ones_like(widths), widths, np.array(list(map(len, drawn))), tokenised))


def _samples_in(row: Sample) -> Iterator[tuple[list[list[int]], int]]:
    """The ids of each one's rows, and its number of labels."""
    if "prompt_ids" in row:
        answers = row["chosen_ids"], row["rejected_ids"]
        yield [row["prompt_ids"] + answer for answer in answers], sum(map(len, answers))
        return
    starts = np.flatnonzero(np.array(row.get("position_ids", [0])) == 0)[1:]
    for ids, labels in zip(np.split(row["input_ids"], starts), np.split(row["labels"], starts), strict=True):
        yield [ids.tolist()], int((labels != -100).sum())
