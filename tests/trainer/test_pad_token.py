import pytest
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    GenerationConfig,
)

from harness.models import build_model
from smartpad_plugin import ConfigError, attach, ensure_pad_token

EOS = 2


@pytest.mark.parametrize(
    ("tokens", "wanted", "chosen"),
    [
        ({}, "auto", "<|pad|>"),
        ({"pad_token": None}, "auto", "<|im_end|>"),
        ({"pad_token": None, "eos_token": None, "unk_token": "?"}, "auto", "?"),
        ({"pad_token": "<absent>", "unk_token": "?"}, "auto", "<|im_end|>"),
        ({}, "EOS", "<|im_end|>"),
        ({}, "<|im_start|>", "<|im_start|>"),
    ],
)
def test_the_choice(tokenizer, caplog, tokens, wanted, chosen):
    for name, token in tokens.items():
        setattr(tokenizer, name, token)
    with caplog.at_level("INFO", "smartpad"):
        assert ensure_pad_token(tokenizer, pad_token=wanted) == tokenizer.get_vocab()[chosen]
    assert (tokenizer.pad_token, len(tokenizer)) == (chosen, 384)
    assert f"pad token: {chosen!r}" in caplog.text


@pytest.mark.parametrize(
    ("wanted", "message"), [("auto", "neither an EOS nor an UNK.*Set"), ("unk", "no UNK"), ("<new>", "never grows")]
)
def test_no_usable_token_stops(tokenizer, wanted, message):
    tokenizer.pad_token = tokenizer.eos_token = None
    with pytest.raises(ConfigError, match=message):
        ensure_pad_token(tokenizer, pad_token=wanted)


def test_a_pad_token_without_an_embedding_is_replaced(tokenizer):
    tokenizer.add_special_tokens({"pad_token": "<added>"})
    assert ensure_pad_token(tokenizer) == 384
    assert ensure_pad_token(tokenizer, build_model()) == EOS


def test_eos_keeps_its_label_and_its_embedding_trains_and_what_is_saved_agrees(trainer, tokenizer, tmp_path, said):
    tokenizer.pad_token = None
    data = [{"input_ids": [5, EOS, 6 + index, *[7] * index, EOS]} for index in range(8)]
    options = {"data": data, "options": {"data_collator": DataCollatorForLanguageModeling(tokenizer, mlm=False)}}
    ours = trainer(**options)
    assert attach(ours.trainer).pad_token == "<|im_end|>"
    ours.trainer.train()
    stock = trainer(**options)
    stock.trainer.train()
    assert [any((batch["labels"] == EOS).any() for batch in run.batches) for run in (ours, stock)] == [True, False]
    assert any("Every real EOS keeps its label" in line for line in said)
    rows = [model.get_input_embeddings().weight[EOS] for model in (ours.trainer.model, build_model())]
    assert not rows[0].equal(rows[1])

    ours.trainer.save_model(tmp_path / "saved")
    saved = [kind.from_pretrained(tmp_path / "saved") for kind in (AutoTokenizer, AutoConfig, GenerationConfig)]
    assert [each.pad_token_id for each in saved] == [EOS] * 3
    # The manual's warning about a reload, and its remedy.
    reloaded = [
        AutoModelForCausalLM.from_pretrained(tmp_path / "saved", **keys) for keys in ({}, {"pad_token_id": None})
    ]
    assert [model.get_input_embeddings().padding_idx for model in reloaded] == [EOS, None]


@pytest.mark.parametrize(("last", "warning"), [(EOS, None), (9, "no EOS token"), (-100, "no token at all")])
def test_the_first_batches_are_checked(trainer, said, last, warning):
    run = trainer(data=[{"input_ids": [5, 6, abs(last)], "labels": [-100, -100, last]}] * 48)
    attach(run.trainer)
    run.trainer.train()
    assert [warning in line for line in said if "supervise" in line] == ([True] if warning else [])
