"""What safety costs on SmolLM2-135M's shape with LoRA: the probe, and each step's check for changes."""

import tempfile
import time
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import peft
import torch
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from harness.models import build_model, build_tokenizer
from smartpad_plugin import attach
from smartpad_plugin.patching import around
from smartpad_plugin.trainer.attach import attachment_of

from .attached import GPU, LOG
from .report import output_to, print_table

SHAPE = {"vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SHAPE |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True, "initializer_range": 0.02}
STEPS = 6


def main() -> None:
    clock = time.perf_counter if GPU else time.process_time
    torch.set_num_threads(1)
    model = peft.get_peft_model(
        build_model(**SHAPE), peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    )
    rows = [np.random.default_rng(seed).integers(3, 2048, 100 + 9 * seed).tolist() for seed in range(4 * STEPS)]
    data = [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids} for ids in rows]
    seconds: dict[str, list[float]] = {"get_batch_samples": [], "training_step": [], "review": []}

    def timing(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        start, result = clock(), original(*args, **kwargs)
        seconds[name].append(clock() - start)
        return result

    with tempfile.TemporaryDirectory() as folder, output_to(LOG):
        step = {"per_device_train_batch_size": 4, "max_steps": STEPS, "gradient_checkpointing": True}
        arguments = TrainingArguments(folder, **step, bf16=GPU, save_strategy="no", report_to="none")
        trainer = Trainer(model, arguments, DataCollatorForSeq2Seq(build_tokenizer(["a"])), data)
        attach(trainer)
        for name in seconds:
            around(attachment_of(trainer) if name == "review" else trainer, name, partial(timing, name))
        trainer.train()
    step, checks, probe = (
        median(seconds["training_step"]),
        seconds["review"][-STEPS + 2 :],
        seconds["get_batch_samples"][0],
    )
    print(f"A step of 4 samples takes {step:.2f} s on {torch.cuda.get_device_name() if GPU else 'one thread'}.")
    spread = f"{median(checks) * 1e6:.0f} µs ({min(checks) * 1e6:.0f} to {max(checks) * 1e6:.0f})"
    table = [
        ["the probe, once", f"{probe:.1f} s", f"{probe / step:.0%}"],
        ["the check", spread, f"{median(checks) / step:.4%}"],
    ]
    print_table(["Work", "Time", "Share of a step"], table)


if __name__ == "__main__":
    main()
