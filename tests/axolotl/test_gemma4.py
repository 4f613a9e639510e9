"""Gemma 4 lays a mask of its own over the causal one when it gets token types, which Axolotl's trainer adds."""

import pytest
from transformers import Gemma4AudioFeatureExtractor, Gemma4ImageProcessor, Gemma4Processor, Gemma4VideoProcessor

from harness import data
from harness.compare import assert_same_training
from harness.models import build_tokenizer
from harness.shrink import tiny_model


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma4")
    model = tiny_model("gemma4")
    model.config.text_config.use_bidirectional_attention = "vision"
    tokenizer = build_tokenizer(text for row in data.instructions(43) for text in row.values())
    tokenizer._set_model_specific_special_tokens({f"{name}_token": f"<{name}>" for name in ("image", "boi", "eoi")})
    parts = Gemma4AudioFeatureExtractor(), Gemma4ImageProcessor(), tokenizer, Gemma4VideoProcessor()
    Gemma4Processor(*parts, tokenizer.chat_template).save_pretrained(folder)
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained(folder)
    return lambda **options: job(model=folder, steps=2, learning_rate=0.005, **options).run()


def test_text_is_flattened_and_shares_its_starts(run):
    ours, stock = run(), run(stock=True)
    assert ours.flattened
    assert ours.real_tokens < stock.real_tokens
    assert_same_training(ours, stock)
