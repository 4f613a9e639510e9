import types

import pytest
import yaml
from llamafactory.hparams import get_infer_args, parser
from llamafactory.train.sft import trainer as sft_trainer
from llamafactory.train.tuner import run_exp

import smartpad_llamafactory
from harness.watch import watching
from smartpad_llamafactory import seams
from smartpad_plugin import ConfigError


def test_overrides_on_the_command_line(job, said, monkeypatch):
    config = str(job(keys={"pad_to_multiple_of": 20}).write_config())
    overrides = "pad_to_multiple_of=auto", "smartpad.head_alignment=false", "smartpad.tokens_per_pass=null"
    monkeypatch.setattr("sys.argv", ["train", config, *overrides])
    with watching() as record:
        run_exp()
    assert {length % 16 for length in record.lengths} == {0, 8}
    assert len(record.lengths) == 6
    assert "INFO smartpad: pad_to_multiple_of = 8" in said


def test_an_argv_list(job):
    config = yaml.safe_load(job(keys={"pad_to_multiple_of": 20}).write_config().read_text())
    with watching() as record:
        run_exp([word for key, value in config.items() for word in (f"--{key}", str(value))])
    assert {length % 20 for length in record.lengths} == {0}


def test_other_commands_accept_our_keys(assets):
    model_args, *_ = get_infer_args({"model_name_or_path": str(assets.model), "pad_to_multiple_of": "auto"})
    assert model_args.model_name_or_path == str(assets.model)


def test_installing_by_hand_patches_once():
    before = parser._parse_args, sft_trainer.CustomSeq2SeqTrainer.__init__
    smartpad_llamafactory.install()
    assert (parser._parse_args, sft_trainer.CustomSeq2SeqTrainer.__init__) == before


def test_the_stock_host_is_aligned_for_ulysses_and_warned(job, said):
    ours = job(keys={"sequence_parallel_size": 4}).run()
    assert {length % 32 for length in ours.lengths} == {0}
    assert any(line.startswith("WARNING") and "does not shard sequences" in line for line in said)


def test_a_host_without_the_trainer_seam(job, said, monkeypatch):
    monkeypatch.delattr(sft_trainer, "CustomSeq2SeqTrainer")
    assert {length % 16 for length in job().run().lengths} == {0, 8}
    assert ["Standing aside" in line for line in said] == [True]
    with pytest.raises(ConfigError, match=r"supports LLaMA-Factory 0\.9"):
        job(keys={"pad_to_multiple_of": "auto"}).run()


def test_a_host_without_the_parser_seam(said):
    seams._patch_parser(types.ModuleType("parser"))
    assert "lacks hparams.parser._parse_args" in said[0]
