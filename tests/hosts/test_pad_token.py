"""The pad token and the padding side in the real host."""

import shutil

import pytest
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from harness.compare import assert_same_training
from harness.hosts import HOST
from smartpad_plugin import ConfigError

EOS = 2
WITH_EOS = {"keys": {"smartpad": {"pad_token": "eos"}}}


@pytest.mark.parametrize(
    "stage", ["sft", "dpo", "kto", "vision", *(["pt", "rm"] if HOST == "llamafactory" else ["orpo"])]
)
def test_padding_with_eos_changes_no_loss(job, stage):
    options = {"steps": 2, "learning_rate": 0.005}
    ours = job(stage, **options, **WITH_EOS).run()
    assert getattr(ours.trainer.processing_class, "tokenizer", ours.trainer.processing_class).pad_token_id == EOS
    assert_same_training(ours, job(stage, **options).run())


def test_the_stock_host_masks_eos_by_id(job, tmp_path):
    stage = "pt" if HOST == "llamafactory" else "vision"
    model = shutil.copytree(job(stage).model, tmp_path / "model")
    AutoTokenizer.from_pretrained(model, pad_token="<|im_end|>").save_pretrained(model)
    runs = [job(stage, model=model, steps=1, stock=stock).run() for stock in (True, False)]
    assert [any((batch["labels"] == EOS).any() for batch in run.batches) for run in runs] == [False, True]


@pytest.mark.parametrize(("wanted", "pad_id"), [("auto", EOS), ("<|im_start|>", 1)])
def test_a_missing_pad_token_is_set_everywhere_and_eos_is_not_frozen(job, assets, tmp_path, said, wanted, pad_id):
    model = shutil.copytree(assets.model, tmp_path / "model")
    AutoTokenizer.from_pretrained(model, pad_token=None).save_pretrained(model)
    AutoConfig.from_pretrained(model, pad_token_id=None).save_pretrained(model)
    run = job(model=model, steps=1, keys={"smartpad": {"pad_token": wanted}})
    embedding = run.run().trainer.model.get_input_embeddings()
    assert (embedding.num_embeddings, embedding.padding_idx) == (384, None)
    saved = [kind.from_pretrained(run.folder / "out") for kind in (AutoTokenizer, AutoConfig, GenerationConfig)]
    assert [each.pad_token_id for each in saved] == [pad_id] * 3
    assert sum("pad token: " in line for line in said) == 1


def test_an_unknown_token_stops_before_the_weights_load(job, assets, tmp_path):
    model = shutil.copytree(assets.model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(ConfigError, match="never grows"):
        job(model=model, keys={"smartpad": {"pad_token": "<new>"}}).run()


def test_left_padding_for_dpo_has_positions_that_skip_it(job):
    ours = job("dpo", learning_rate=0.005, keys={"smartpad": {"padding_side": "left"}}).run()
    for batch in ours.batches:
        mask = batch["attention_mask"]
        assert mask[:, -1].all()
        assert batch["position_ids"][:, -1].equal(mask.sum(1) - 1)
    assert_same_training(ours, job("dpo", learning_rate=0.005, stock=True).run())


def test_left_padding_is_refused_where_the_trainer_gives_no_positions(job):
    with pytest.raises(ConfigError, match="the kto trainer gives the model no positions"):
        job("kto", keys={"smartpad": {"padding_side": "left"}}).run()
