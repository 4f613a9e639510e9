"""`fused_ops: auto` beside `false` on one CPU thread, where it has little to gain and must not lose."""

import tempfile
from functools import partial
from itertools import product

import numpy as np
import peft
import torch
from transformers import Trainer, TrainingArguments

from harness.models import build_model
from smartpad_plugin import attach

from .report import print_table
from .turns import in_turns, ratio

SHAPE = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 4, "num_hidden_layers": 4}
ROWS, LENGTH, ROUNDS = 2, 512, 20


def train(bf16: bool, reentrant: bool, fused_ops: str | bool) -> None:
    model = build_model(vocab_size=2048, **SHAPE).to(torch.bfloat16 if bf16 else torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    rows = np.random.default_rng(0).integers(3, 2048, (ROWS * (1 + ROUNDS), LENGTH)).tolist()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=ROWS,
            num_train_epochs=1,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": reentrant},
            bf16=bf16,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
        )
        data = [{"input_ids": ids, "attention_mask": [1] * LENGTH, "labels": ids} for ids in rows]
        trainer = Trainer(model, arguments, train_dataset=data)
        attach(trainer, fused_ops=fused_ops)
        trainer.train()


def main() -> None:
    rows = []
    for bf16, reentrant in product([False, True], repeat=2):
        seconds = in_turns([partial(train, bf16, reentrant, setting) for setting in (False, "auto")], ROUNDS)
        rows.append(
            ["bf16" if bf16 else "float32", "reentrant" if reentrant else "non-reentrant", ratio(*seconds[..., 0])]
        )
    print_table(["Precision", "Checkpoints", "Speed"], rows)


if __name__ == "__main__":
    main()
