"""A TRL trainer on the sample data. It is in a module of its own so that ranks can import it."""

from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import datasets
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, set_seed

from harness import data
from harness.watch import Record
from smartpad_plugin import attach

OLD_TRL = version("trl").startswith("0.")
PACKS = {"bfd": {"packing": True}, "padding_free": {"padding_free": True, "max_length": None}}
PACKS["wrapped"] = {"packing": True, "packing_strategy": "wrapped"}


def build_trainer(path, tokenizer, folder, kind, start="", parts=None, samples=18, **arguments):
    usual = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "max_steps": 3, "use_cpu": True}
    usual |= {"bf16": False, "optim": "sgd", "learning_rate": 0.005, "gradient_checkpointing": False}
    usual |= {"report_to": "none", "save_strategy": "no", "logging_steps": 1}
    set_seed(0)  # For a reward model's new head.
    if kind == "reward":
        model = AutoModelForSequenceClassification.from_pretrained(path, num_labels=1)
    else:
        model = AutoModelForCausalLM.from_pretrained(path)
    model.warnings_issued = {}  # TRL 0.24's DPOTrainer writes to it, and transformers 5 has none.
    rows = [{**row, "instruction": f"{start}{row['instruction']}\n"} for row in data.preferences(samples)]
    if kind == "sft":
        rows = [{"prompt": row["instruction"], "completion": row["output"]} for row in rows]
    else:
        rows = [{"prompt": r["instruction"], "chosen": r["chosen"], "rejected": r["rejected"]} for r in rows]
    # Not before now: LLaMA-Factory fixes TRL's checks for optional packages only if it is imported first.
    module = import_module(f"trl.experimental.{kind}" if kind in ("orpo", "cpo") and not OLD_TRL else "trl")
    name = "Reward" if kind == "reward" else kind.upper()
    record, dataset = Record(), datasets.Dataset.from_list(rows)
    parts = {"train_dataset": dataset, "eval_dataset": dataset, "processing_class": tokenizer, **(parts or {})}
    config = getattr(module, f"{name}Config")(str(folder), **usual | arguments)
    record.follow(getattr(module, f"{name}Trainer")(model, args=config, **parts))
    return record


@dataclass(frozen=True)
class TrlPacks:
    """Twenty steps of SFTTrainer. With `resumed`, it goes on from step 7 of the run before it."""

    model: Path
    folder: Path
    case: str
    stock: bool
    on_inputs: bool = False
    resumed: bool = False

    def run(self):
        folder = self.folder / f"{self.case}-{self.stock}-{self.on_inputs}"
        keys = {"max_steps": 20, "eval_strategy": "steps", "eval_steps": 10, "per_device_train_batch_size": 2}
        keys |= {"max_length": 160, "completion_only_loss": not self.on_inputs, **PACKS[self.case]}
        keys |= {"save_strategy": "steps", "save_steps": 7, "samples": 43}
        record = build_trainer(self.model, AutoTokenizer.from_pretrained(self.model), folder, "sft", **keys)
        if not self.stock:
            attach(record.trainer, tokens_per_pass=4096)
        record.trainer.train(str(folder / "checkpoint-7") if self.resumed else None)
        return record
