import pickle
from collections import Counter

import datasets
import pytest
import torch

from harness.compare import sample_losses, samples_in
from harness.models import build_model
from smartpad_plugin import ConfigError, attach
from smartpad_plugin.data.packing import datasets as packed

EPOCH = {"max_steps": -1, "num_train_epochs": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


@pytest.fixture
def pack_and_train(trainer):
    def train(settings=None, max_length=64, prepare=None, **options):
        record = trainer(**{**EPOCH, **options})
        attach(record.trainer, max_length=max_length, **{"packing": True, **(settings or {})})
        if prepare:
            prepare(record.trainer)
        record.trainer.train()
        return record

    return train


def ids_of(rows):
    return Counter(tuple(row["input_ids"]) for row in rows)


@pytest.mark.parametrize("options", [{}, {"dataloader_drop_last": True}, {"dataloader_num_workers": 1}], ids=str)
def test_every_sample_is_seen_once_and_steps_follow_the_packs(pack_and_train, samples, said, options):
    data = datasets.Dataset.from_list([{**row, "text": "unused"} for row in samples()])
    record = pack_and_train(data=data, **options)
    assert Counter(samples_in(record.batches)) == ids_of(samples())
    assert record.trainer.state.max_steps == len(record.logged("loss")) == 4
    assert {length % 16 for length in record.lengths} == {0}
    assert any("packed 27 samples into" in line and "in place of 4" in line for line in said)
    pickle.dumps(record.trainer.get_train_dataloader().collate_fn)


def test_a_samples_loss_is_what_it_is_alone_and_the_control_differs(trainer, samples, lose_boundaries):
    def losses(**settings):
        record = trainer(learning_rate=0.0, **EPOCH)
        attach(record.trainer, max_length=128, **settings)
        found = sample_losses(record.trainer)
        record.trainer.train()
        return found

    alone = losses(batching="host")
    assert losses(packing=True) == pytest.approx(alone, abs=1e-5)
    lose_boundaries(unnoticed=True)
    assert losses(packing=True) != pytest.approx(alone, abs=1e-3)


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
def test_samples_longer_than_a_pack_lose_no_token(pack_and_train, samples, said, strategy):
    record = pack_and_train({"packing_strategy": strategy}, max_length=32)
    seen = torch.cat([batch["input_ids"][batch["attention_mask"] == 1] for batch in record.batches])
    assert Counter(seen.tolist()) == Counter(token for row in samples() for token in row["input_ids"])
    too_long = [len(row["input_ids"]) - 32 for row in samples() if len(row["input_ids"]) > 32]
    expected = {
        "bfd": f"{len(too_long)} samples are longer than a pack",
        "bfd_split": f"{len(too_long)} samples were split: {sum(too_long)} tokens",
        "wrapped": "whose samples attend to each other",
    }
    assert any(expected[strategy] in line for line in said)


def test_a_stream_is_packed_in_a_bounded_buffer(trainer, samples, monkeypatch):
    monkeypatch.setattr(packed, "BUFFER_SAMPLES", 10)
    read = []

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            for row in samples(90):
                read.append(row)
                yield row

    record = trainer(data=Stream(), per_device_train_batch_size=1)
    attach(record.trainer, max_length=128, packing=True)
    batches = iter(record.trainer.get_train_dataloader())
    first = next(batches)
    assert len(read) <= 20
    assert Counter(samples_in([first, *batches])) == ids_of(samples(90))


@pytest.mark.parametrize(
    "settings", [{"packing": True}, {"eval_packing": True}, {"packing": True, "eval_packing": False}]
)
def test_evaluation_sees_every_sample_once_and_predictions_keep_their_rows(trainer, samples, settings):
    data = samples(11, seed=1)
    ours, stock = (trainer(options={"eval_dataset": {"a": data}}, per_device_eval_batch_size=size) for size in (16, 11))
    attach(ours.trainer, max_length=64, **settings)
    assert ours.trainer.evaluate()["eval_a_loss"] == pytest.approx(stock.trainer.evaluate()["eval_a_loss"], rel=0.02)
    assert ids_of(data) <= Counter(samples_in(ours.eval_batches))
    assert (len(ours.trainer.get_eval_dataloader("a").dataset) < 11) == settings.get("eval_packing", True)
    assert len(ours.trainer.predict(data).predictions) == 11


def test_a_model_that_would_leak_is_refused(pack_and_train, lose_boundaries):
    hybrid = build_model("lfm2", layer_types=["conv", "full_attention"], block_ff_dim=96)
    with pytest.raises(ConfigError, match=r"cannot keep this model's samples apart.*conv"):
        pack_and_train(model=hybrid)
    lose_boundaries()
    with pytest.raises(ConfigError, match="changed its neighbour's output"):
        pack_and_train()


def test_boundaries_that_vanish_before_the_model_stop_the_run(pack_and_train):
    def drop_positions(trainer):
        step = trainer.training_step
        trainer.training_step = lambda model, inputs, *rest: step(model, {"input_ids": inputs["input_ids"]}, *rest)

    with pytest.raises(ConfigError, match="without its `position_ids`"):
        pack_and_train(prepare=drop_positions)


def test_the_padding_of_a_pack_is_one_sequence(pack_and_train):
    for batch in pack_and_train().batches:
        tail = batch["position_ids"][batch["attention_mask"] == 0]
        assert tail.tolist() == list(range(len(tail)))


def test_what_cannot_be_packed_says_why(pack_and_train, samples):
    with pytest.raises(ConfigError, match="Pass `max_length`"):
        pack_and_train(max_length=None)
    with pytest.raises(ConfigError, match="batches hold weight"):
        pack_and_train(data=[{**row, "weight": 1.0} for row in samples()], remove_unused_columns=False)


@pytest.mark.parametrize("averaged", [False, True], ids=["summed", "averaged"])
@pytest.mark.parametrize(
    ("strategy", "rows", "stream"),
    [("bfd", 1, False), ("bfd_split", 1, True), ("bfd_split", 3, False), ("wrapped", 1, False)],
)
def test_the_evaluation_loss_is_the_mean_over_labels(trainer, samples, strategy, rows, stream, averaged):
    """Every piece fills a pack, so under each strategy the packs are these rows."""
    pieces = [
        {"input_ids": row["input_ids"], "labels": [-100] * (32 - count) + row["input_ids"][32 - count :]}
        for row, count in zip(samples(8, 32, 32), [0, 0, 0, 2, 0, 30, 0, 9], strict=True)
    ]
    joined = [{name: a[name] + b[name] for name in a} for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
    data = datasets.Dataset.from_list(pieces if strategy == "bfd" else joined)
    ours = trainer(per_device_eval_batch_size=rows).trainer
    ours.model_accepts_loss_kwargs = not averaged
    attach(ours, max_length=32, packing=True, packing_strategy=strategy)
    loss = ours.evaluate(data.to_iterable_dataset() if stream else data, metric_key_prefix="held")["held_loss"]
    assert loss == pytest.approx(trainer(per_device_eval_batch_size=8).trainer.evaluate(pieces)["eval_loss"], rel=1e-5)
    assert ours.state.log_history[-1]["held_loss"] == loss


def test_a_stream_warns_of_samples_longer_than_a_pack(pack_and_train, samples):
    with pytest.warns(UserWarning, match="longer than a pack"):
        pack_and_train(max_length=32, data=datasets.Dataset.from_list(samples()).to_iterable_dataset(), max_steps=1)
