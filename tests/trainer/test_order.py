import datasets
import numpy as np
import pytest

from harness.compare import samples_in
from smartpad_plugin import ConfigError, attach

EPOCHS = {"max_steps": -1, "num_train_epochs": 2}


def test_grouping_cuts_padding_sees_each_sample_once_an_epoch_and_warns(both, samples, said):
    stock, ours, _ = both(settings={"batching": "group_by_length", "pad_to_multiple_of": 1}, **EPOCHS)
    assert ours.padding < stock.padding / 2
    seen = samples_in(ours.batches)
    assert sorted(seen[:27]) == sorted(seen[27:]) == sorted(tuple(row["input_ids"]) for row in samples())
    assert seen[:27] != seen[27:]
    assert any(line.startswith("WARNING") and "loss curve" in line for line in said)


def test_a_stream_cannot_be_grouped(trainer, samples):
    stream = datasets.Dataset.from_list(samples()).to_iterable_dataset()
    with pytest.raises(ConfigError, match="cannot sort a stream"):
        attach(trainer(data=stream).trainer, batching="group_by_length")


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
