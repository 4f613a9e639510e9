import json
import shutil

import pytest
from transformers import TrainerCallback

from harness.compare import counted
from smartpad_plugin import attach, hookimpl
from smartpad_plugin.trainer.attach import attachment_of
from smartpad_plugin.trainer.counter import TokenCounter

COUNTS = ("real_tokens", "shared_tokens", "supervised_tokens", "padding_tokens")


@pytest.fixture
def report(tmp_path):
    return lambda: json.loads((tmp_path / "smartpad_report.json").read_text())


@pytest.mark.parametrize("batching", ["flatten", "regroup", "host"])
def test_the_report_equals_an_independent_count(both, report, batching):
    _, ours, _ = both(settings={"batching": batching}, gradient_checkpointing=True)
    found = report()
    assert {name: found[name] for name in COUNTS} == counted([ours])
    assert (found["schema_version"], found["batching"], found["pad_to_multiple_of"]) == (1, batching, 16)
    assert found["plan"]["reasons"]
    assert "transformers" in found["versions"]


def test_split_tokens_are_counted(both, samples, report):
    both(
        settings={"packing": True, "packing_strategy": "bfd_split", "max_length": 32}, max_steps=-1, num_train_epochs=2
    )
    assert report()["cut_tokens"] == 2 * sum(max(len(row["input_ids"]) - 32, 0) for row in samples())


def test_earlier_callbacks_get_the_figures_and_only_logging_steps_wait(trainer, monkeypatch):
    logged, collected, collect = [], [], TokenCounter.total
    monkeypatch.setattr(TokenCounter, "total", lambda self: (collected.append(1), collect(self))[1])

    class Board(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            logged.append(dict(logs))

    record = trainer(options={"callbacks": [Board()]}, max_steps=6, logging_steps=3)
    attach(record.trainer, batching="host")
    record.trainer.train()
    assert len(collected) == 3
    masks = [batch["attention_mask"] for batch in record.batches[:7]]
    assert logged[0]["padding_share"] == pytest.approx(
        1 - sum(map(int, (m.sum() for m in masks))) / sum(m.numel() for m in masks), abs=1e-4
    )
    assert logged[1]["real_tokens_per_second"] > 0


def test_the_counts_are_right_after_a_resume(trainer, tmp_path, report):
    def train(resume=None):
        record = trainer(max_steps=5, save_strategy="steps", save_steps=2, logging_steps=3)
        attach(record.trainer)
        record.trainer.train(resume)
        return [report()[name] for name in (*COUNTS, "first_step", "last_step")]

    unbroken = train()
    shutil.copytree(tmp_path / "checkpoint-2", tmp_path / "kept")
    assert train(str(tmp_path / "kept")) == unbroken
    stock = trainer(max_steps=5, restore_callback_states_from_checkpoint=True)
    assert stock.trainer.train(str(tmp_path / "kept")).global_step == 5


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"pad_to_multiple_of": 512}, "pad_to_multiple_of: auto"),
        ({"pad_to_multiple_of": 64, "batching": "host"}, "batching: auto"),
        ({}, None),
    ],
)
def test_much_padding_is_warned_of_once(both, samples, said, settings, advice):
    both(settings=settings, data=samples(longest=40), max_steps=6)
    assert [advice in line for line in said if "so far are padding" in line] == ([True] if advice else [])


def test_a_report_that_cannot_be_written_fails_nothing_and_plugins_still_get_it(trainer, tmp_path, said):
    received = []

    class Plugin:
        @hookimpl
        def smartpad_report(self, report):
            received.append(report)

    (tmp_path / "smartpad_report.json").mkdir()
    record = trainer()
    attach(record.trainer)
    attachment_of(record.trainer).run.manager.register(Plugin())
    assert record.trainer.train().global_step == 4
    assert any(line.startswith("WARNING") and "the report did not reach" in line for line in said)
    assert received[0]["real_tokens"] == record.real_tokens
    assert not list(tmp_path.glob(".smartpad*"))
