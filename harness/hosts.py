"""Describes one CPU training job in either host's keys, and runs it in this process."""

import gc
import json
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import yaml
from transformers import set_seed

from .foretold import assert_foretold
from .watch import Record, watching

HOST = next((name for name in ("llamafactory", "axolotl") if find_spec(name)), None)
_ALPACA = {"prompt": "instruction", "query": "input", "response": "output"}
_OPENAI_TAGS = {"role_tag": "role", "content_tag": "content"}
_OPENAI_TAGS |= {f"{role}_tag": role for role in ("system", "user", "assistant")}
PLUGIN = "smartpad_axolotl.SmartPadPlugin"
ONE_EPOCH = {"llamafactory": {"max_steps": -1, "num_train_epochs": 1}, "axolotl": {"max_steps": None, "num_epochs": 1}}


@dataclass(frozen=True)
class Job:
    model: Path | str
    data: Path
    folder: Path
    stage: str = "sft"
    micro_batch: int = 4
    accumulation: int = 2
    steps: int = 3
    max_length: int = 512
    chat: bool = False
    """Whether rows hold `messages` in place of the Alpaca columns."""
    media: bool = False
    """Whether rows hold images, as `harness.vision` saves them."""
    lora: bool = False
    checkpointing: bool = False
    evaluate: bool = False
    optimizer: str = "sgd"
    learning_rate: float = 0.05
    stock: bool = False
    """Run the host without smartpad."""
    keys: dict[str, Any] = field(default_factory=dict)
    """More keys for either host. Those in `llamafactory` and `axolotl` are for that host alone."""
    llamafactory: dict[str, Any] = field(default_factory=dict)
    axolotl: dict[str, Any] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)
    """Set on the trainer's arguments, for those that a host has no key for."""
    averaged: bool = False
    """Have the trainer average the loss within each micro-batch, as Axolotl 0.19 does."""
    variables: dict[str, str] = field(default_factory=dict)
    command_name: str = "train"

    def write_config(self) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        shared = {
            "output_dir": str(self.folder / "out"),
            "gradient_accumulation_steps": self.accumulation,
            "max_steps": self.steps,
            "learning_rate": self.learning_rate,
            "logging_steps": 1,
            "save_strategy": "no",
            "warmup_steps": 0,
            "seed": 7,
            "bf16": False,
            "dataloader_num_workers": 0,
        }
        own = _llamafactory(self) if HOST == "llamafactory" else _axolotl(self)
        config = {**shared, **own, **self.keys, **getattr(self, str(HOST))}
        path = self.folder / f"config{os.environ.get('RANK', '')}.yaml"
        path.write_text(yaml.safe_dump(config))
        return path

    @property
    def environment(self) -> dict[str, str]:
        environment = {**self.variables, **({"SMARTPAD_DISABLE": "1"} if self.stock else {})}
        if "RANK" in os.environ and "deepspeed" not in self.keys:
            environment["ACCELERATE_USE_CPU"] = "true"
        return environment

    def report(self) -> Any:
        """What smartpad wrote at the end of the run."""
        return json.loads((self.folder / "out" / "smartpad_report.json").read_text())

    def command(self, python: Path | str = sys.executable) -> list[str]:
        """The host's own command line for this job."""
        config = str(self.write_config())
        if HOST == "llamafactory":
            return [str(Path(python).with_name("llamafactory-cli")), "train", config]
        return [str(Path(python).with_name("axolotl")), "train", config, "--launcher", "python"]

    def run(self, prepare: Callable[[Any], None] | None = None) -> Record:
        def prepare_all(trainer: Any) -> None:
            vars(trainer.args).update(self.arguments)
            if self.averaged:
                trainer.model_accepts_loss_kwargs = False
            if prepare:
                prepare(trainer)

        config = str(self.write_config())
        entry = import_module(
            "llamafactory.train.tuner" if HOST == "llamafactory" else f"axolotl.cli.{self.command_name}"
        )
        # The hosts collect garbage many times in a run, and would each time walk every module that is loaded.
        gc.collect()
        gc.freeze()
        set_seed(0)  # Axolotl 0.19 makes adapters and new heads before it sets its seed.
        with (
            # `datasets` rebinds os.environ to a copy, which would outlive the patch below.
            mock.patch.object(os, "environ", os.environ),
            mock.patch.dict(os.environ, self.environment),
            mock.patch.object(sys, "argv", ["train", config]),
            saving_in_this_process(),
            _keeping_schemas() if HOST == "axolotl" else nullcontext(),
            watching(prepare_all) as record,
        ):
            if HOST == "llamafactory":
                entry.run_exp()
            else:
                entry.do_cli(config)
        if record.trainer is not None and not (prepare or self.arguments or self.averaged):
            assert_foretold(
                Path(config), {"WORLD_SIZE": str(record.trainer.args.world_size), **self.variables}, record.trainer
            )
        return record


def saving_in_this_process() -> Any:
    """To save a data set, Axolotl would start a process, which takes longer than a whole job here."""
    from datasets import Dataset

    save = Dataset.save_to_disk
    return mock.patch.object(
        Dataset, "save_to_disk", lambda *args, **kwargs: save(*args, **{**kwargs, "num_proc": None})
    )


def _keeping_schemas() -> Any:
    """Axolotl would build the classes of its config anew in each job."""
    plugins = import_module("axolotl.integrations.base").PluginManager.get_instance
    return mock.patch("axolotl.utils.config.merge_input_args", lambda: _schemas(*plugins().get_input_args()))


@cache
def _schemas(*of_plugins: str) -> Any:
    return import_module("axolotl.integrations.config").merge_input_args()


def _llamafactory(job: Job) -> dict[str, Any]:
    dataset: dict[str, Any] = {"file_name": str(job.data.resolve())}
    if job.stage in ("dpo", "rm"):
        dataset |= {"ranking": True, "columns": {**_ALPACA, "chosen": "chosen", "rejected": "rejected"}}
    elif job.stage == "kto":
        dataset["columns"] = {**_ALPACA, "kto_tag": "label"}
    elif job.chat:
        dataset |= {"formatting": "openai", "columns": {"messages": "messages"}, "tags": _OPENAI_TAGS}
    elif job.stage == "pt":
        dataset["columns"] = {"prompt": "output"}
    if job.media:
        dataset["columns"] = {**dataset.get("columns", _ALPACA), "images": "images", "videos": "videos"}
    folder = job.folder / f"data{os.environ.get('RANK', '')}"
    folder.mkdir(exist_ok=True)
    (folder / "dataset_info.json").write_text(json.dumps({"data": dataset}))
    config = {
        "model_name_or_path": str(job.model),
        "stage": job.stage,
        "do_train": True,
        "finetuning_type": "lora" if job.lora else "full",
        "dataset": "data",
        "dataset_dir": str(folder),
        "template": "chatml",
        "cutoff_len": job.max_length,
        "per_device_train_batch_size": job.micro_batch,
        "per_device_eval_batch_size": job.micro_batch,
        "disable_gradient_checkpointing": not job.checkpointing,
        "optim": job.optimizer,
        "lr_scheduler_type": "constant",
        "use_cpu": "deepspeed" not in job.keys,  # With it, accelerate would quietly leave DeepSpeed out.
        "report_to": "none",
        "disable_tqdm": True,
    }
    if job.stage == "vision":
        config |= {"stage": "sft", "template": "qwen2_vl"}
    if job.evaluate:
        config |= {"val_size": 10, "eval_strategy": "steps", "eval_steps": job.steps}
    return config


def _axolotl(job: Job) -> dict[str, Any]:
    config = {
        "base_model": str(job.model),
        "datasets": [
            {
                "path": str(job.data.resolve()),
                "ds_type": "json",
                "type": "chat_template" if job.chat else _axolotl_format(job.stage),
            }
        ],
        "dataset_prepared_path": str(job.data.with_name("prepared")),
        "dataset_num_proc": 0,
        "sequence_len": job.max_length,
        "micro_batch_size": job.micro_batch,
        "eval_batch_size": job.micro_batch,
        "num_epochs": 100,
        "gradient_checkpointing": job.checkpointing,
        "optimizer": job.optimizer,
        "lr_scheduler": "constant",
        "attn_implementation": "sdpa",
        "tf32": False,
        "dataloader_pin_memory": False,
    }
    if not job.stock:
        config["plugins"] = [PLUGIN]
    if job.stage == "rm":
        config |= {"reward_model": True, "model_type": "AutoModelForSequenceClassification", "chat_template": "chatml"}
    elif job.stage == "vision":
        config |= {"processor_type": "AutoProcessor", "chat_template": "qwen2_vl", "skip_prepare_dataset": True}
        config |= {"remove_unused_columns": False}
    elif job.stage == "stream":
        del config["datasets"]
        files = [str(job.data.resolve())]
        config["pretraining_dataset"] = [{"path": "json", "data_files": files, "type": "pretrain"}]
    elif job.stage not in ("sft", "pt"):
        config |= {"rl": job.stage, "remove_unused_columns": False}
    if job.stage == "orpo":
        config |= {"orpo_alpha": 0.1, "chat_template": "chatml"}
    if job.stage == "grpo":
        generations = {"num_generations": job.micro_batch, "max_completion_length": 5, "use_vllm": False}
        config["trl"] = {**generations, "reward_funcs": ["harness.data.reward"]}
        del config["datasets"][0]["type"]
    if job.lora:
        config |= {"adapter": "lora", "lora_r": 8, "lora_alpha": 16, "lora_dropout": 0.0, "lora_target_linear": True}
        # The host turns these Triton kernels on by default, and they need a GPU.
        config |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")}
    if job.evaluate:
        config |= {"val_set_size": 0.25, "eval_steps": job.steps}
    return config


def _axolotl_format(stage: str) -> str | dict[str, str]:
    if stage == "dpo":
        return {"field_prompt": "instruction", "prompt_format": "{prompt}\n"}
    if stage == "kto":
        return {"field_prompt": "instruction", "field_completion": "output"}
    formats = {"rm": "bradley_terry.chat_template", "orpo": "chat_template.argilla", "vision": "chat_template"}
    return formats.get(stage, "alpaca")
