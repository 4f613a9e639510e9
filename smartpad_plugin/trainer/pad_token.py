"""Settles the pad token on a live trainer."""

from typing import Any

from ..data.collation.fields import text_tokenizer
from ..data.tokens import embedding_rows, input_embedding, set_pad_token, share_pad_id
from ..models.parts import models_of, unwrap_model
from ..run import Run


def settle_pad_token(trainer: Any, tokenizer: Any, run: Run) -> tuple[str | None, list[str]]:
    """Returns the token and the lines that explain it. A trainer without a tokenizer has none."""
    collator = trainer.data_collator
    given = (text_tokenizer(each) for each in (tokenizer, getattr(collator, "tokenizer", None)))
    tokenizers = [each for each in given if hasattr(each, "convert_tokens_to_ids")]
    if not tokenizers:
        return None, []
    models = [unwrap_model(model) or model for model in models_of(trainer, trainer.model)]
    wanted, rows = run.settings.pad_token, embedding_rows(models[0])
    reasons = [set_pad_token(each, wanted, rows) for each in tokenizers]
    lines = [run.pad_token_reason or reasons[0]]
    pad_id = tokenizers[0].pad_token_id
    for model in models:
        share_pad_id(model, pad_id)
    if "pad_token_id" in getattr(collator, "__dict__", ()):  # TRL's collators keep the id and no tokenizer.
        collator.pad_token_id = pad_id

    embedding, eos_id = input_embedding(models[0]), getattr(tokenizers[0], "eos_token_id", None)
    if eos_id is not None and getattr(embedding, "padding_idx", None) == eos_id and embedding.weight.requires_grad:
        lines.append(
            "this checkpoint's config makes EOS the embedding's `padding_idx`, so that row is not trained as an "
            "input. To train it, set `pad_token_id` to null in the model's config.json."
        )
    return str(tokenizers[0].pad_token), lines
