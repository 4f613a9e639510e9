import sys
import types

import pytest
import yaml
from llamafactory.data import loader
from llamafactory.hparams import get_infer_args, get_train_args, parser
from llamafactory.train.sft import trainer as sft_trainer
from llamafactory.train.tuner import run_exp

import smartpad_llamafactory
from harness.watch import watching
from smartpad_llamafactory import patches, runs
from smartpad_llamafactory.modules import HPARAMS, LOADER, V1_PARSER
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


def test_one_process_is_aligned_for_ulysses_and_warned(job, said):
    ours = job(keys={"sequence_parallel_size": 4}).run()
    assert {length % 32 for length in ours.layer_lengths} == {0}
    assert any(line.startswith("WARNING") and "world size of 1 does not split" in line for line in said)


def test_a_host_without_the_trainer_internal(job, said, monkeypatch):
    monkeypatch.delattr(sft_trainer, "CustomSeq2SeqTrainer")
    assert {length % 16 for length in job().run().lengths} == {0, 8}
    assert ["Standing aside" in line for line in said] == [True]
    with pytest.raises(ConfigError, match=r"supports LLaMA-Factory 0\.9"):
        job(keys={"pad_to_multiple_of": "auto"}).run()


SPLIT = {"smartpad": {"packing": True, "packing_strategy": "bfd_split"}}


def parse(job, **keys):
    return get_train_args(yaml.safe_load(job(keys=keys).write_config().read_text()))


@pytest.mark.parametrize("change", ["renamed", "moved", "other parameters"])
def test_a_host_without_the_loader_internal(job, said, monkeypatch, change):
    other = types.ModuleType(LOADER)
    if change == "other parameters":
        other._get_preprocessed_dataset = lambda dataset, options: dataset
    patches.patch(other)
    monkeypatch.setitem(sys.modules, LOADER, None if change == "moved" else other)
    assert runs.run_of(parse(job)[2]) is None
    assert ["_get_preprocessed_dataset" in line and "Standing aside" in line for line in said] == [True]
    with pytest.raises(ConfigError, match=r"lacks data\.loader"):
        parse(job, **SPLIT)


def test_splitting_stops_where_the_host_tokenises_past_the_internal(job, monkeypatch):
    routed = loader._get_preprocessed_dataset

    def past(*args, **kwargs):
        return routed.__wrapped__(*args, **kwargs)

    vars(past).update(vars(routed))
    monkeypatch.setattr(loader, "_get_preprocessed_dataset", past)
    with pytest.raises(ConfigError, match="bfd_split` would lose tokens"):
        job(max_length=64, keys=SPLIT).run()


def test_splitting_warns_of_data_that_was_saved_tokenised(job, said, tmp_path):
    parse(job, tokenized_path=str(tmp_path), **SPLIT)
    assert not any("tokenized_path" in line for line in said)
    (tmp_path / "dataset_dict.json").touch()
    parse(job, tokenized_path=str(tmp_path), **SPLIT)
    assert any(line.startswith("WARNING") and "tokenized_path" in line for line in said)


@pytest.mark.parametrize(("name", "internal"), [(HPARAMS, "_parse_args"), (V1_PARSER, "get_args")])
def test_a_host_without_a_parser_internal(said, monkeypatch, tmp_path, name, internal):
    monkeypatch.setitem(sys.modules, f"{HPARAMS}.parser", types.ModuleType("parser"))
    config = tmp_path / "c.yaml"
    config.write_text("stage: sft")
    monkeypatch.setattr("sys.argv", ["llamafactory-cli", "train", str(config)])
    patches.patch(types.ModuleType(name))
    assert [internal in line and "Standing aside" in line for line in said] == [True]
    for words in (["train", str(config), "smartpad.packing=true"], ["--pad_to_multiple_of", "16"]):
        monkeypatch.setattr("sys.argv", ["llamafactory-cli", *words])
        with pytest.raises(ConfigError, match=internal):
            patches.patch(types.ModuleType(name))
