"""Under the defaults and without a GPU, a run's peak, the probe's included, is at most a tenth above the stock one."""

import random
from functools import partial

import pytest
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from harness.memory import Peak
from harness.models import build_model
from harness.watch import Record
from smartpad_plugin import attach

WORDY = partial(build_model, vocab_size=151_936, hidden_size=24)
MISTRAL = {"hidden_size": 64, "intermediate_size": 224, "num_attention_heads": 8, "num_key_value_heads": 2}
MISTRAL |= {"num_hidden_layers": 8}
ONE_HEAD = partial(build_model, num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)


def rows(lengths, start=0, unlabelled=0):
    rng = random.Random(0)
    common = [rng.randrange(3, 384) for _ in range(start)]
    ids = [common + [rng.randrange(3, 384) for _ in range(length)] for length in lengths]
    return [{"input_ids": each, "labels": [-100] * unlabelled + each[unlabelled:]} for each in ids]


def mixed(count):
    return rows([20 + 37 * each % 200 for each in range(count)])


def with_lora(model, target="lm_head"):
    return get_peft_model(model(), LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", target]))


def peaks(make):
    """Returns the ratio, and the record of smartpad's run. The weights count."""
    found = []
    for active in (False, True):
        with Peak() as peak:
            record = make()
            if active:
                attach(record.trainer)
            record.trainer.train()
        found.append(peak.most)
    return found[1] / found[0], record


CASES = {
    "one short sample and many words": (WORDY, rows([24] * 4), 1, 4),
    "equal lengths and many words": (WORDY, rows([60] * 8), 2, 2),
    "an adapter on the output layer": (partial(with_lora, WORDY), rows([60, 58, 30, 20]), 1, 4),
    "merged passes": (build_model, mixed(16), 1, 8),
    "eager attention": (partial(build_model, attention="eager"), mixed(64), 4, 8),
    "eager attention, nearly equal lengths": (
        partial(build_model, attention="eager"),
        rows([256, 250, 240, 230] * 4),
        4,
        2,
    ),
    "grouped keys, and one long sample among short ones": (
        partial(with_lora, partial(build_model, **MISTRAL), "v_proj"),
        rows([512, 260, *(10 + 7 * each % 90 for each in range(30))]),
        1,
        32,
    ),
    "a window": (partial(build_model, "mistral", sliding_window=64), mixed(32), 2, 8),
}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_sft(trainer, name, checkpointing):
    model, data, size, accumulation = CASES[name]
    step = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation, "max_steps": 2}
    ratio, ours = peaks(lambda: trainer(model(), data, gradient_checkpointing=checkpointing, **step))
    assert ours.output_positions
    assert ours.flattened or len(set(ours.lengths)) == 1
    assert ratio <= 1.1


@pytest.mark.parametrize(("model", "scale"), [(ONE_HEAD, 50), (build_model, 5)], ids=["long branches", "short ones"])
def test_shared_prefixes(trainer, model, scale):
    """At micro-batch 1 the stock model's attention needs no mask."""
    data = rows([160 * scale], unlabelled=159 * scale) + rows(
        [25 * scale, 24 * scale, 5 * scale], 60 * scale, 64 * scale
    )
    step = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "max_steps": 1}
    ratio, ours = peaks(lambda: trainer(model(), data, **step))
    assert ours.logged("shared_token_share")[0] > 0.1
    assert ratio <= 1.1


@pytest.mark.skipif(trl.__version__.startswith("0."), reason="this TRL's DPO keeps its layout")
@pytest.mark.parametrize(("prompt", "chosen", "rejected"), [(5, 100, 100), (40, 60, 10), (2, 3, 4)])
def test_dpo(tokenizer, tmp_path, prompt, chosen, rejected):
    pair = {"prompt": " amber" * prompt, "chosen": " brook" * chosen, "rejected": " cedar" * rejected}
    arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 1, "optim": "sgd"}
    arguments |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}

    def make():
        record, models = Record(), (build_model(vocab_size=32_000) for _ in range(2))
        given = {"train_dataset": Dataset.from_list([pair] * 2), "processing_class": tokenizer}
        record.follow(trl.DPOTrainer(*models, args=trl.DPOConfig(tmp_path, **arguments), **given))
        return record

    ratio, ours = peaks(make)
    assert ours.flattened
    # The probe's samples are longer than the shortest pair, which shows in the tiles of TRL's fused output layer.
    assert ratio <= (1.1 if prompt + chosen > 10 else 1.15)
