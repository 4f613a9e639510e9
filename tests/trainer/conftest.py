import gc
import random
from importlib import import_module

import pytest
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from harness.hosts import HOST
from harness.models import build_model
from harness.watch import Record
from smartpad_plugin import attach

if HOST == "llamafactory":
    import llamafactory.extras.packages  # noqa: F401  This host's TRL works on transformers 5 only after this patch.


@pytest.fixture(autouse=True, scope="module")
def quick_garbage_collection():
    """Each `train()` collects garbage, and would spend most of a test on walking the modules that are loaded."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def installed():
    """Imports a library that a test on a GPU needs. A skip would be easy to overlook."""

    def load(name):
        try:
            return import_module(name)
        except ImportError as error:
            pytest.fail(
                f"`{name}` is missing, so this was not tested. requirements/gpu*.txt list it. ({error})", pytrace=False
            )

    return load


@pytest.fixture
def tokenizer(assets):
    return AutoTokenizer.from_pretrained(assets.model)


@pytest.fixture(scope="session")
def samples():
    """Makes tokenised samples. The first third of each is a prompt, except in every fifth, which is all labels."""

    def make(count=27, shortest=3, longest=60, seed=0):
        rng = random.Random(seed)
        rows = []
        for index in range(count):
            ids = [rng.randrange(3, 384) for _ in range(rng.randint(shortest, longest))]
            prompt = len(ids) // 3 if index % 5 else 0
            rows.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [-100] * prompt + ids[prompt:]})
        return rows

    return make


@pytest.fixture(scope="session")
def prompted(samples):
    """Makes samples that begin with one of two system prompts, which have their first half in common."""

    def make(start=80):
        rng = random.Random(1)
        common, *halves = ([rng.randrange(3, 384) for _ in range(start // 2)] for _ in range(3))
        prompts = [common + half for half in halves]
        fill = {"attention_mask": [1] * start, "labels": [-100] * start}
        return [
            {name: {**fill, "input_ids": prompts[index % 2]}[name] + values for name, values in row.items()}
            for index, row in enumerate(samples())
        ]

    return make


@pytest.fixture
def trainer(tokenizer, samples, tmp_path):
    """Makes a plain Trainer, and the record of what it will do."""

    def make(model=None, data=None, cls=Trainer, options=None, **arguments):
        defaults = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "max_steps": 4}
        defaults |= {"optim": "sgd", "learning_rate": 0.05, "logging_steps": 1, "save_strategy": "no"}
        defaults |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
        record = Record()
        record.follow(
            cls(
                model=build_model() if model is None else model,
                args=TrainingArguments(tmp_path, **{**defaults, **arguments}),
                train_dataset=samples() if data is None else data,
                **{
                    "processing_class": tokenizer,
                    "data_collator": DataCollatorForSeq2Seq(tokenizer),
                    **(options or {}),
                },
            )
        )
        return record

    return make


@pytest.fixture
def both(trainer, said):
    """Trains twice, stock and with smartpad, and returns both records and the logged line on the layout."""

    def train(model=build_model, settings=None, **options):
        records = []
        for active in (False, True):
            record = trainer(model(), **options)
            if active:
                attach(record.trainer, **settings or {})
            record.trainer.train()
            records.append(record)
        return *records, next(line for line in reversed(said) if "batching = " in line)

    return train
