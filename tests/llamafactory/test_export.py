import json

import pytest
from llamafactory.train import tuner
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from smartpad_plugin import ConfigError

OWN, SPARE = ("<|pad|>", 0), ("<|im_start|>", 1)


@pytest.fixture
def export(assets, tmp_path):
    """Returns the saved pad token and its id, on which the tokenizer and both configs must agree."""

    def run(**keys):
        folder = tmp_path / "exported"
        tuner.export_model(
            {"model_name_or_path": str(assets.model), "template": "chatml", "export_dir": str(folder), **keys}
        )
        tokenizer = AutoTokenizer.from_pretrained(folder)
        for name in ("config.json", "generation_config.json"):
            assert json.loads((folder / name).read_text())["pad_token_id"] == tokenizer.pad_token_id
        return tokenizer.pad_token, tokenizer.pad_token_id

    return run


@pytest.fixture
def adapter(assets, tmp_path):
    def save(pad_token):
        folder = tmp_path / "adapter"
        get_peft_model(AutoModelForCausalLM.from_pretrained(assets.model), LoraConfig()).save_pretrained(folder)
        AutoTokenizer.from_pretrained(assets.model, pad_token=pad_token).save_pretrained(folder)
        return str(folder)

    return save


@pytest.mark.parametrize(
    ("block", "saved"),
    [
        ({}, OWN),
        ({"pad_token": SPARE[0]}, SPARE),
        ({"pad_token": "eos"}, ("<|im_end|>", 2)),
        ({"pad_token": SPARE[0], "enabled": False}, OWN),
    ],
    ids=str,
)
def test_the_pad_token_that_is_set_is_saved(export, block, saved):
    assert export(smartpad=block) == saved


def test_a_merged_adapter_keeps_the_pad_token_that_it_was_trained_with(export, adapter, said):
    assert export(adapter_name_or_path=adapter(SPARE[0])) == SPARE
    assert export(adapter_name_or_path=adapter("<new>")) == OWN
    assert said[-1].startswith("WARNING smartpad: the adapter's pad token '<new>'")


def test_a_token_that_the_model_lacks_is_refused_before_saving(export, tmp_path):
    with pytest.raises(ConfigError, match="pad_token"):
        export(smartpad={"pad_token": "<new>"})
    assert not (tmp_path / "exported").exists()


def test_a_host_without_the_export_internal(export, said, monkeypatch):
    monkeypatch.setattr(tuner, "load_model", tuner.load_model.__wrapped__)
    assert export() == OWN
    assert ["Standing aside" in line for line in said] == [True]
    with pytest.raises(ConfigError, match=r"lacks train\.tuner\.load_model"):
        export(smartpad={"pad_token": "eos"})
