"""Random runs on torch's own allocator, with tensors that hold no values. `make test-sweep` draws more of them."""

import os
import random
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from harness.gpu.memory import with_capacity
from harness.models import build_model
from harness.small_gpu import forcing
from smartpad_plugin import attach

pytestmark = pytest.mark.simulated

RUNS = int(os.environ.get("SMARTPAD_SEEDS", 100 if os.environ.get("SMARTPAD_SWEEP") else 6))
STEPS = 4


@dataclass
class Drawn:
    seed: int

    def __post_init__(self):
        rng = random.Random(self.seed)
        width = rng.choice([512, 1024, 2048])
        self.kind = rng.choice(["llama", "qwen3", "mistral"])
        self.shape = {"hidden_size": width, "intermediate_size": width * rng.choice([3, 4]), "head_dim": 64}
        self.shape |= {"num_attention_heads": width // 64, "num_key_value_heads": rng.choice([2, 8])}
        self.shape |= {"num_hidden_layers": rng.randint(2, 5), "vocab_size": rng.choice([8000, 32_000, 128_000])}
        self.shape |= {"max_position_embeddings": 2**16}
        losses = ["plain", "smoothed", "dpo"][: 2 if trl.__version__.startswith("0.") else 3]
        self.loss, self.lora = losses[self.seed % len(losses)], rng.random() < 0.6
        size, accumulation = rng.choice([(1, 4), (2, 2), (4, 1), (2, 3)])
        self.arguments = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        self.arguments |= {"gradient_checkpointing": rng.random() < 0.7, "optim": rng.choice(["sgd", "adamw_torch"])}
        longest, start = rng.choice([1000, 4000, 12_000]), rng.choice([0, 0, 200])
        self.rows = []
        for _ in range(size * accumulation * STEPS):
            length = min(int(rng.lognormvariate(0, 0.7) * longest / 3) + 20, longest)
            ids = [7] * start + rng.choices(range(3, 8000), k=length)
            self.rows.append((ids, start + int(length * rng.uniform(0.1, 0.8))))
        self.capacity = rng.choice(["stock's", "a quarter to spare", "a quarter to spare", "roomy"])

    def trainer(self, tokenizer, folder, rows, **changed):
        model = self._model()
        if self.lora:
            model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
        arguments = {"max_steps": STEPS, "bf16": True, "report_to": "none", "save_strategy": "no"}
        arguments |= {"disable_tqdm": True, **self.arguments, **changed}
        if self.loss != "dpo":
            data = [{"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]} for ids, prompt in rows]
            arguments["label_smoothing_factor"] = 0.1 * (self.loss == "smoothed")
            collator = transformers.DataCollatorForSeq2Seq(tokenizer)
            return transformers.Trainer(model, transformers.TrainingArguments(folder, **arguments), collator, data)
        pairs = [{"prompt_ids": ids[:at], "chosen_ids": ids[at:], "rejected_ids": ids[at + 1 :: 2]} for ids, at in rows]
        config, data = trl.DPOConfig(folder, max_length=None, **arguments), Dataset.from_list(pairs)
        with mock.patch.object(trl.DPOTrainer, "_prepare_dataset", lambda *_: data):  # They are ids already.
            reference = None if self.lora else self._model()
            return trl.DPOTrainer(model, reference, args=config, train_dataset=data, processing_class=tokenizer)

    def _model(self):
        with torch.device("cuda"):
            return build_model(self.kind, **self.shape).to(torch.bfloat16 if self.lora else torch.float32)


def train(build, capacity=1e12, stock=False):
    """Returns the most that the allocator reserved, and how often it ran out."""
    with with_capacity(capacity, without_values=True) as state:
        trainer = build()
        if not stock:
            attach(trainer)
        trainer.train()
        assert trainer.state.global_step == trainer.args.max_steps
        return state.most_used, torch.cuda.memory_stats()["num_ooms"]


def retries_of(drawn, tokenizer, folder):
    def build(rows=drawn.rows, **changed):
        return lambda: drawn.trainer(tokenizer, folder, rows, **changed)

    if drawn.capacity == "a quarter to spare":
        # Twice in a step, so that it also meets gradients. Both the longest sample and that with the most labels.
        hardest = [max(drawn.rows, key=lambda row, own=own: len(row[0]) - own * row[1]) for own in (0, 1)]
        alone = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 2}
        with (
            forcing(lambda ladder: ladder.lowest),
            mock.patch("smartpad_plugin.step.planner.Planner.budget", lambda *_: 1),
        ):
            capacity = 1.25 * train(build(hardest, **alone))[0]
    else:
        capacity = train(build(), stock=True)[0] * (3 if drawn.capacity == "roomy" else 1)
    return train(build(), capacity)[1]


def test_every_run_finishes_and_few_need_a_retry(tokenizer, tmp_path, subtests):
    retried = []
    for seed in range(RUNS):
        with subtests.test(seed=seed):
            retried += [seed] * bool(retries_of(Drawn(seed), tokenizer, tmp_path))
    assert len(retried) <= RUNS // 20, retried
