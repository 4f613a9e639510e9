import json

import datasets
import numpy as np
import pytest
from torch.utils.data import IterableDataset
from transformers import Trainer

from harness.compare import assert_same_training, samples_in
from harness.conversations import reasoning, tokenised
from smartpad_plugin import ConfigError, attach
from smartpad_plugin.data.lengths import first_rows

EPOCHS = {"max_steps": -1, "num_train_epochs": 2}


def test_grouping_cuts_padding_sees_each_sample_once_an_epoch_and_warns(both, samples, said):
    stock, ours, _ = both(settings={"batching": "group_by_length", "pad_to_multiple_of": 1}, **EPOCHS)
    assert ours.padding < stock.padding / 2
    seen = samples_in(ours.batches)
    assert sorted(seen[:27]) == sorted(seen[27:]) == sorted(tuple(row["input_ids"]) for row in samples())
    assert seen[:27] != seen[27:]
    assert any(line.startswith("WARNING") and "loss curve" in line for line in said)


@pytest.mark.parametrize("batching", ["group_by_length", "group_by_prefix"])
def test_a_stream_cannot_be_grouped(trainer, samples, batching):
    stream = datasets.Dataset.from_list(samples()).to_iterable_dataset()
    with pytest.raises(ConfigError, match="cannot sort a stream"):
        attach(trainer(data=stream).trainer, batching=batching)


def test_nor_can_one_of_torchs_that_has_a_length(trainer, samples):
    stream = type("Stream", (IterableDataset,), {"__iter__": lambda _: iter(samples()), "__len__": lambda _: 27})()
    with pytest.raises(ConfigError, match="cannot sort a stream"):
        attach(trainer(data=stream).trainer, batching="group_by_prefix")


@pytest.mark.parametrize("length", [-1, 3], ids=["lists", "lists of a fixed length"])
def test_the_ids_of_a_table_are_read_in_its_order(length):
    features = datasets.Features(input_ids=datasets.Sequence(datasets.Value("int32"), length=length))
    rows = np.arange(30).reshape(10, 3)
    table = datasets.Dataset.from_dict({"input_ids": rows}, features).select([7, 2, 3])
    assert np.array_equal(list(first_rows(table, None)), rows[[7, 2, 3]])


def test_under_the_hosts_grouping_predictions_keep_their_order(trainer, samples):
    data = samples(20, seed=1)

    def in_order(active):
        own = trainer(train_sampling_strategy="group_by_length").trainer
        if active:
            attach(own)
        labels = own.predict(data).label_ids
        return all(
            np.array_equal(found[: len(row["labels"])], row["labels"]) for found, row in zip(labels, data, strict=True)
        )

    assert in_order(active=True)
    assert not in_order(active=False)


def test_a_grouped_run_resumes_in_its_second_epoch(trainer, tmp_path):
    def train(resume=None, batching="group_by_length"):
        record = trainer(save_strategy="steps", save_steps=4, **EPOCHS)
        attach(record.trainer, batching=batching)
        record.trainer.train(resume)
        return samples_in(record.batches)

    unbroken = train()
    assert unbroken[27 + 12 :] == train(str(tmp_path / "checkpoint-4"))
    assert unbroken != train(batching="host")


BY_PREFIX = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, **EPOCHS}


@pytest.fixture
def turns(tokenizer):
    return tokenised(reasoning(45), tokenizer)


@pytest.mark.parametrize("container", [list, datasets.Dataset.from_list])
def test_grouping_by_prefix_shares_more_in_as_many_steps(trainer, turns, tmp_path, said, container):
    def train(batching):
        record = trainer(data=container(turns), **BY_PREFIX)
        attach(record.trainer, batching=batching, tokens_per_pass=8192)
        record.trainer.train()
        return record, json.loads((tmp_path / "smartpad_report.json").read_text())

    (_, shuffled), (ours, grouped) = train("auto"), train("group_by_prefix")
    assert (grouped["batching"], grouped["last_step"]) == ("group_by_prefix", shuffled["last_step"])
    assert grouped["shared_tokens"] > 1.5 * shuffled["shared_tokens"]
    seen = samples_in(ours.batches)
    assert sorted(seen[:45]) == sorted(seen[45:]) == sorted(tuple(row["input_ids"]) for row in turns)
    assert seen[:45] != seen[45:]
    assert any(line.startswith("WARNING") and "group_by_prefix` changes" in line for line in said)


@pytest.mark.parametrize("step", [3, 6, 8])
def test_a_run_that_is_grouped_by_prefix_resumes_exactly(trainer, turns, tmp_path, step):
    def train(resume=None):
        record = trainer(data=turns, save_strategy="steps", save_steps=step, **BY_PREFIX)
        attach(record.trainer, batching="group_by_prefix")
        record.trainer.train(resume)
        return record

    unbroken, resumed = train(), train(str(tmp_path / f"checkpoint-{step}"))
    assert samples_in(resumed.batches) == samples_in(unbroken.batches[unbroken.steps.index(step) :])
    assert_same_training(resumed, unbroken)


class OwnSampler(Trainer):
    def _get_train_sampler(self, *_):
        return range(len(self.train_dataset))


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        return super().get_train_dataloader()


@pytest.mark.parametrize(
    ("options", "settings", "reason"),
    [
        ({"train_sampling_strategy": "sequential"}, {}, "by SequentialSampler"),
        ({"train_sampling_strategy": "group_by_length"}, {}, "group_by_length"),
        ({"cls": OwnSampler}, {}, "by range"),
        ({"cls": OwnLoader}, {}, "its own data loader"),
        ({}, {"packing": True, "max_length": 128}, "`smartpad.packing`"),
    ],
)
def test_grouping_by_prefix_is_refused_before_any_step(trainer, options, settings, reason):
    record = trainer(**options)

    def train():
        attach(record.trainer, batching="group_by_prefix", **settings)
        record.trainer.train()

    with pytest.raises(ConfigError, match=f"group_by_prefix.*{reason}"):
        train()
    assert not record.batches


@pytest.mark.parametrize(
    ("settings", "warning"), [({}, "found no groups"), ({"share_prefixes": False}, "gains nothing")]
)
def test_grouping_by_prefix_says_where_it_is_of_no_use(both, said, settings, warning):
    both(settings={"batching": "group_by_prefix", **settings}, max_steps=1)
    assert any(line.startswith("WARNING") and warning in line for line in said)
