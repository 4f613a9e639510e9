import pickle
from collections import Counter
from itertools import cycle

import datasets
import pytest
import torch
from transformers import DataCollatorForLanguageModeling

from harness.compare import sample_losses, samples_in
from harness.models import build_model
from smartpad_plugin import ConfigError, attach
from smartpad_plugin.data.packing import datasets as packed
from smartpad_plugin.data.packing.padding import Padding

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
    assert {length % 8 for length in record.lengths} == {0}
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
    hybrid = build_model("minimax", layer_types=["linear_attention", "full_attention"], num_local_experts=2)
    with pytest.raises(ConfigError, match=r"cannot keep this model's samples apart.*linear_attention"):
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


def padded(row, side, pad_id, fields, width=80):
    fills, missing = {"input_ids": pad_id, "attention_mask": 0, "labels": -100}, width - len(row["input_ids"])
    before = {"left": missing, "right": 0, "both": missing // 2}[side]
    return {name: [fills[name]] * before + row[name] + [fills[name]] * (missing - before) for name in fields}


def ended(rows):
    return [{name: [*values, 1 if name == "attention_mask" else 2] for name, values in row.items()} for row in rows]


CONTAINERS = {
    "list": list,
    "table": datasets.Dataset.from_list,
    "tensors": lambda rows: datasets.Dataset.from_list(rows).with_format("torch"),
    "stream": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
def test_samples_that_arrive_padded_give_the_same_packs(trainer, samples, tokenizer, monkeypatch, strategy, container):
    # To make tensors, LLaMA-Factory's version of `datasets` would import a class that torchvision no longer has.
    monkeypatch.setattr("datasets.config.TORCHVISION_AVAILABLE", False)
    model = build_model()

    def packs(data, labelled):
        options = None if labelled else {"data_collator": DataCollatorForLanguageModeling(tokenizer, mlm=False)}
        ours = trainer(model, CONTAINERS[container](data), options=options, **{**EPOCH, "max_steps": 1}).trainer
        attach(ours, max_length=48, packing=True, packing_strategy=strategy)
        return [{name: rows.tolist() for name, rows in batch.items()} for batch in ours.get_train_dataloader()]

    rows = ended(samples(9))
    for pad_id in (0, 2):
        tokenizer.pad_token_id = pad_id
        for fields in (["input_ids", "attention_mask", "labels"], ["input_ids", "labels"], ["input_ids"]):
            expected = packs([{name: row[name] for name in fields} for row in rows], "labels" in fields)
            sides = cycle(["left", "right", "both"])
            data = [padded(row, next(sides), pad_id, fields) for row in rows]
            only_padding = padded({name: [] for name in fields}, "right", pad_id, fields)
            assert packs([only_padding, *data], "labels" in fields) == expected, (pad_id, fields)


@pytest.mark.parametrize(
    ("special", "sample", "kept"),
    [
        ((0, 1, 2), {"input_ids": [0, 5, 0, 6, 0, 0]}, [5, 0, 6]),
        ((2, 2, 2), {"input_ids": [2, 2, 5, 2, 6, 2, 2]}, [2, 5, 2, 6, 2]),
        ((2, 1, 2), {"input_ids": [5, 2, 2, 2], "labels": [5, 2, 2, -100]}, [5, 2, 2]),
        ((0, 1, 2), {"input_ids": [0, 5, 0, 0], "attention_mask": [1, 1, 1, 0]}, [0, 5, 0]),
        ((0, 1, 2), {"input_ids": [5, 9, 6, 9], "attention_mask": [1, 0, 1, 0]}, [5, 6]),
        ((None, None, None), {"input_ids": [5, 0, 0]}, [5, 0, 0]),
    ],
)
def test_a_pad_id_that_is_part_of_the_text_stays(special, sample, kept):
    padding = Padding(*special)
    assert padding.remove(sample)["input_ids"] == kept
    lengths, removed = padding.measure(datasets.Dataset.from_list([sample]))
    assert (lengths.tolist(), removed) == ([len(kept)], len(sample["input_ids"]) - len(kept))


def test_padded_samples_train_as_the_plain_ones_and_the_padding_is_counted(pack_and_train, samples, said):
    ours = pack_and_train(data=[padded(row, "left", 0, list(row)) for row in samples()])
    assert ours.logged("loss") == pack_and_train().logged("loss")
    removed = sum(80 - len(row["input_ids"]) for row in samples())
    assert any(f"leave out those {removed:,} positions" in line for line in said)
    assert not any("longer than a pack" in line for line in said)


@pytest.mark.parametrize("container", ["list", "table"])
def test_buckets_and_grouping_go_by_the_width_that_padded_samples_give_a_batch(trainer, samples, container):
    rows = [padded(row, "right", 0, list(row), width) for row, width in zip(samples(24), cycle([64, 160]))]
    ours = trainer(data=CONTAINERS[container](rows)).trainer
    assert attach(ours, batching="group_by_length", length_buckets=2).rounding.buckets[-1] == 160
    widths = [batch["input_ids"].shape[1] for batch in ours.get_train_dataloader()]
    assert sorted(widths) == [64] * 3 + [160] * 3
