"""Runs in each host's environment, against the real host."""

import pickle
import pickletools
import zipfile

import pytest

from harness.hosts import HOST
from smartpad_plugin import ConfigError, SmartPadCollator

STOCK_MULTIPLE = {"llamafactory": 8, "axolotl": 64}[HOST]
HOST_LAYOUT = {"smartpad": {"batching": "host"}}


def longest(record):
    return [int(batch["attention_mask"].sum(1).max()) for batch in record.batches]


def rounded(lengths, multiple):
    return [-(-length // multiple) * multiple for length in lengths]


@pytest.fixture(scope="module")
def stock(job):
    return job(stock=True, steps=5).run()


@pytest.mark.parametrize(
    ("keys", "multiple"),
    [
        ({}, 16),
        ({"pad_to_multiple_of": "Auto"}, 16),
        ({"pad_to_multiple_of": "20"}, 20),
        ({"pad_to_multiple_of": 1}, 1),
        ({"pad_to_multiple_of": None}, 1),
        ({"pad_to_multiple_of": "auto", "smartpad": {"enabled": False}}, STOCK_MULTIPLE),
    ],
)
def test_lengths_follow_the_setting_and_the_loss_stays(job, stock, said, keys, multiple):
    ours = job(steps=5, keys={**HOST_LAYOUT, **keys}).run()
    assert ours.lengths == rounded(longest(stock), multiple)
    assert (ours.lengths == stock.lengths) == (multiple == STOCK_MULTIPLE)
    # Axolotl follows an integer by itself, so the lengths alone do not show who rounded them.
    assert (f"INFO smartpad: pad_to_multiple_of = {multiple}" in said) == (multiple != STOCK_MULTIPLE)
    assert ours.logged("loss") == pytest.approx(stock.logged("loss"), abs=1e-5)
    assert len(ours.logged("loss")) == 5


def test_the_environment_switch_gives_the_stock_host(job, stock):
    keys = {"pad_to_multiple_of": "auto", "smartpad": {"strict": True}}
    plugins = {"plugins": ["smartpad_axolotl.SmartPadPlugin"]}
    assert job(stock=True, steps=5, keys=keys, axolotl=plugins).run().lengths == stock.lengths


def test_the_decision_is_logged_through_the_host(job, said):
    job(steps=1, keys={"pad_to_multiple_of": 20}).run()
    log = "\n".join(said)
    assert "INFO smartpad: pad_to_multiple_of = 20" in log
    assert "attention heads: 12, from num_attention_heads in the config of" in log
    assert log.count("WARNING smartpad: pad_to_multiple_of: 20 breaks a rule") == 1


def test_text_takes_the_fast_path_in_workers_and_in_evaluation(job):
    def forbid_the_hosts_collator(trainer):
        assert isinstance(trainer.data_collator, SmartPadCollator)
        pickle.dumps(trainer.data_collator)
        vars(trainer.data_collator)["fallback"] = None

    keys = {"pad_to_multiple_of": 20, "dataloader_num_workers": 1, **HOST_LAYOUT}
    ours = job(evaluate=True, keys=keys).run(forbid_the_hosts_collator)
    assert ours.eval_batches
    assert {batch["input_ids"].shape[1] % 20 for batch in ours.batches + ours.eval_batches} == {0}


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"pad_to_multiple_of": value}, "`pad_to_multiple_of`.*auto") for value in (0, -8, 3.5, True, "sixteen", 1 << 21)]
    + [({"smartpad": {"tokens_per_pass": value}}, "`smartpad.tokens_per_pass`.*auto") for value in (0, -1, "many")]
    + [({"smartpad": {"enable": True}}, "Did you mean `enabled`"), ({"fp8_backend": "x"}, "`fp8_backend`.*torchao")],
)
def test_bad_input_stops_before_the_model_loads(job, tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        job(model=tmp_path / "no-such-model", keys=keys).run()


def test_a_mistake_in_the_hosts_keys_gets_the_hosts_error(job):
    with pytest.raises(ValueError, match=r"cutof_len|lora_r") as error:
        job(llamafactory={"cutof_len": 8}, axolotl={"lora_r": "eight"}, keys={"pad_to_multiple_of": "auto"}).run()
    assert not isinstance(error.value, ConfigError)


def test_a_checkpoint_does_not_need_smartpad(job):
    ours = job(steps=1, keys={"save_strategy": "steps", "save_steps": 1})
    ours.run()
    checkpoint = ours.folder / "out" / "checkpoint-1"
    assert "smartpad" not in (checkpoint / "config.json").read_text()
    with zipfile.ZipFile(checkpoint / "training_args.bin") as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    classes = [argument for opcode, argument, _ in pickletools.genops(data) if opcode.name == "GLOBAL"]
    assert classes
    assert not any("smartpad" in name for name in classes)
