"""Random runs on a GPU that follows real tensors. `make test-sweep` draws more of them."""

import os
import random
from dataclasses import dataclass
from statistics import median

import pytest
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from harness.compare import assert_same_training
from harness.models import build_model
from harness.small_gpu import on_a_small_gpu
from harness.watch import Record

SEEDS = range(int(os.environ.get("SMARTPAD_SEEDS", 60 if os.environ.get("SMARTPAD_SWEEP") else 4)))
STEPS = 5


@dataclass
class Drawn:
    seed: int

    def __post_init__(self):
        rng = random.Random(self.seed)
        width = rng.choice([32, 64])
        self.shape = {"hidden_size": width, "intermediate_size": width * rng.choice([2, 4])}
        self.shape |= {
            "num_hidden_layers": rng.randint(2, 5),
            "num_attention_heads": 4,
            "vocab_size": rng.choice([384, 4000]),
        }
        self.shape |= {"num_key_value_heads": rng.choice([1, 4]), "attention": rng.choice(["sdpa", "sdpa", "eager"])}
        self.kind, more = rng.choice([("llama", {}), ("mistral", {"sliding_window": 48}), ("qwen2", {})])
        self.shape |= more
        losses = ["plain", "smoothed", "dpo"][: 2 if trl.__version__.startswith("0.") else 3]
        self.loss, self.lora = losses[self.seed % len(losses)], rng.random() < 0.5
        size, accumulation = rng.choice([(1, 6), (2, 3), (3, 2), (6, 1)])
        self.arguments = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        self.arguments |= {"gradient_checkpointing": rng.random() < 0.7, "optim": rng.choice(["sgd", "adamw_torch"])}
        self.arguments |= {
            "gradient_checkpointing_kwargs": {"use_reentrant": rng.random() < 0.5},
            "learning_rate": 1e-4,
        }
        longest = rng.choice([120, 240])
        lengths = [min(int(rng.lognormvariate(0, 0.6) * longest / 3) + 12, longest) for _ in range(6 * STEPS)]
        self.rows = [
            ([rng.randrange(3, 384) for _ in range(each)], int(each * rng.uniform(0.1, 0.6))) for each in lengths
        ]
        self.spare = rng.choice([1.25, 1.25, 1.6, 3])

    def trainer(self, make, tokenizer, folder, rows=None, **changed):
        model, rows = build_model(self.kind, **self.shape), rows or self.rows
        if self.lora:
            model = get_peft_model(
                model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
            )
        arguments = {"max_steps": STEPS, **self.arguments, **changed}
        if self.loss != "dpo":
            data = [{"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]} for ids, prompt in rows]
            return make(model, data, label_smoothing_factor=0.1 * (self.loss == "smoothed"), **arguments)
        letters = [("".join(chr(33 + each % 30) for each in ids), prompt) for ids, prompt in rows]
        pairs = [{"prompt": text[:at], "chosen": text[at:], "rejected": text[at::2]} for text, at in letters]
        arguments |= {"report_to": "none", "save_strategy": "no", "logging_steps": 1}
        arguments = {"use_cpu": True, "bf16": False, **arguments}
        reference = None if self.lora else build_model(self.kind, **self.shape)
        record, given = Record(), {"train_dataset": Dataset.from_list(pairs), "processing_class": tokenizer}
        record.follow(trl.DPOTrainer(model, reference, args=trl.DPOConfig(folder, **arguments), **given))
        return record


@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_fits_wherever_its_longest_sample_does(trainer, tokenizer, tmp_path, seed):
    drawn = Drawn(seed)

    def build(**options):
        return lambda: drawn.trainer(trainer, tokenizer, tmp_path, **options)

    stock = build()()
    stock.trainer.train()
    # Twice, so that it also meets gradients and the optimizer's state.
    alone = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    longest = [max(drawn.rows, key=lambda row: len(row[0]))] * 4
    limit = int(drawn.spare * on_a_small_gpu(build(rows=longest, max_steps=2, **alone)).gpu.most)

    ours = on_a_small_gpu(build(), limit, {"memory_limit": limit})
    assert ours.gpu.refusals == 0
    assert_same_training(ours, stock)
    foreseen = [each for each in ours.plans if each.step > 0]
    assert all(each.real <= each.predicted for each in foreseen)
    excess = [each.predicted / each.real for each in foreseen]
    # The first pass of a much longer sample gets a looser bound.
    assert median(excess) <= 1.3

    unforeseen = on_a_small_gpu(build(), limit, {})
    assert_same_training(unforeseen, stock)
